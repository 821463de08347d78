//! What each rank should get, in plain code that shares nothing with the plans or the kernels.

use std::ops::Range;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};

use crate::Op;
use crate::element::DType;
use crate::plan::Collective::*;
use crate::plan::hosts::HostMap;
use crate::reduce::tests::reference::fold;
use crate::sim::case::{Case, reduces};

pub(super) struct Expected<'a> {
    case: &'a Case,
    inputs: &'a [Vec<u8>],
    reduced: Vec<u8>,
}

impl<'a> Expected<'a> {
    pub fn new(case: &'a Case, map: &HostMap, inputs: &'a [Vec<u8>]) -> Self {
        let reduced = if reduces(case.collective) { reduce(case, map, inputs) } else { Vec::new() };
        Self { case, inputs, reduced }
    }

    /// `None` if the rank has no output.
    pub fn output(&self, rank: usize) -> Option<Vec<u8>> {
        let (inputs, root) = (self.inputs, self.case.root);
        let block_from = |from: usize| &inputs[from][self.block(from, rank)];
        Some(match self.case.collective {
            Reduce | Gather if rank != root => return None,
            AllReduce | Reduce | Barrier => self.reduced.clone(),
            ReduceScatter => self.reduced[self.block(0, rank)].to_vec(),
            AllGather | Gather => inputs.concat(),
            Broadcast => inputs[root].clone(),
            Scatter => block_from(root).to_vec(),
            AllToAll => (0..inputs.len()).flat_map(block_from).copied().collect(),
        })
    }

    /// Where the input of `from` has its block for `to`.
    fn block(&self, from: usize, to: usize) -> Range<usize> {
        let bytes = |to| self.case.count(from, to) * self.case.dtype.size();
        let start = (0..to).map(bytes).sum();
        start..start + bytes(to)
    }
}

/// Folds each host's ranks, which rounds half floats once, and then the hosts.
fn reduce(case: &Case, map: &HostMap, inputs: &[Vec<u8>]) -> Vec<u8> {
    use DType::*;
    let (dtype, size) = (case.dtype, inputs.len());
    if !matches!(dtype, F16 | BF16 | F32 | F64 | C64 | C128) {
        // Integers give the same in any order.
        return fold(dtype, case.op, inputs, &[]);
    }
    let scale = 1.0 / size.next_power_of_two() as f64;
    let on_host = |host: usize| {
        let ranks = map.ranks_on(host);
        let sources: Vec<_> = ranks.iter().map(|&rank| inputs[rank].clone()).collect();
        let factors: Vec<_> = ranks.iter().map(|&rank| case.factor(rank)).collect();
        match (case.op, dtype) {
            (Op::Avg, F16 | BF16) => {
                fold(dtype, Op::PremulSum(scale), &sources, &vec![scale; ranks.len()])
            }
            (Op::Avg, _) => fold(dtype, Op::Sum, &sources, &[]),
            (op, _) => fold(dtype, op, &sources, &factors),
        }
    };
    let hosts: Vec<_> = (0..map.hosts()).map(on_host).collect();
    let sum = || fold(dtype, Op::Sum, &hosts, &[]);
    let half_average = |widen: fn(&[u8]) -> Vec<u8>| {
        let wide: Vec<_> = hosts.iter().map(|host| widen(host)).collect();
        convert(&fold(F32, Op::Sum, &wide, &[]), |sum: f32| sum / (size as f64 * scale) as f32)
    };
    match (case.op, dtype) {
        (Op::Avg, F16) => convert(&half_average(|it| convert(it, f16::to_f32)), f16::from_f32),
        (Op::Avg, BF16) => convert(&half_average(|it| convert(it, bf16::to_f32)), bf16::from_f32),
        (Op::Avg, F32 | C64) => convert(&sum(), |sum: f32| sum / size as f32),
        (Op::Avg, _) => convert(&sum(), |sum: f64| sum / size as f64),
        (Op::PremulSum(_), _) => sum(),
        (op, _) => fold(dtype, op, &hosts, &[]),
    }
}

fn convert<A: Pod, B: Pod>(bytes: &[u8], change: impl Fn(A) -> B) -> Vec<u8> {
    let mut result = Vec::new();
    for element in bytes.chunks(size_of::<A>()) {
        result.extend_from_slice(bytes_of(&change(pod_read_unaligned(element))));
    }
    result
}
