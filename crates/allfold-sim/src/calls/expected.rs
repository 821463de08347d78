//! What each rank should get, in plain code that shares nothing with the plans or the kernels.

use std::ops::Range;

use allfold_kernels::reference::{fold, fold_to_f32, round_to};
use allfold_kernels::{DType, Op, fill_with_identity};
use allfold_proto::call::Collective::*;
use allfold_proto::call::Variant;
use allfold_proto::program::HostMap;
use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};

use super::case::{Case, reduces};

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
            _ if self.case.variant.is_scan() => self.scanned(rank),
            Reduce | Gather if rank != root => return None,
            AllReduce | Reduce | Barrier => self.reduced.clone(),
            ReduceScatter => self.reduced[self.block(0, rank)].to_vec(),
            AllGather | Gather => inputs.concat(),
            Broadcast => inputs[root].clone(),
            Scatter => block_from(root).to_vec(),
            AllToAll => (0..inputs.len()).flat_map(block_from).copied().collect(),
        })
    }

    /// The same on every layout.
    fn scanned(&self, rank: usize) -> Vec<u8> {
        let (Case { dtype, op, variant, .. }, mut identity) = (*self.case, self.inputs[0].clone());
        match rank + usize::from(variant == Variant::Scan) {
            0 => fill_with_identity(dtype, op, &mut identity),
            count => return fold(dtype, op, &self.inputs[..count], &[]),
        }
        identity
    }

    /// Where the input of `from` has its block for `to`.
    fn block(&self, from: usize, to: usize) -> Range<usize> {
        let bytes = |to| self.case.count(from, to) * self.case.dtype.size();
        let start = (0..to).map(bytes).sum();
        start..start + bytes(to)
    }
}

/// Folds each host's ranks, and then the hosts.
fn reduce(case: &Case, map: &HostMap, inputs: &[Vec<u8>]) -> Vec<u8> {
    use DType::*;
    let (dtype, size) = (case.dtype, inputs.len());
    if !matches!(dtype, F16 | BF16 | F32 | F64 | C64 | C128) || matches!(case.op, Op::Min | Op::Max)
    {
        // These give the same in any order.
        return fold(dtype, case.op, inputs, &[]);
    }
    if map.hosts() == 1 {
        let factors: Vec<_> = (0..size).map(|rank| case.factor(rank)).collect();
        return fold(dtype, case.op, inputs, &factors);
    }
    let scale = 1.0 / size.next_power_of_two() as f32;
    let on_host = |host: usize| {
        let ranks = map.ranks_on(host);
        let sources: Vec<_> = ranks.iter().map(|&rank| inputs[rank].clone()).collect();
        let factors: Vec<_> = ranks.iter().map(|&rank| case.factor(rank)).collect();
        let digits = match (dtype, case.op) {
            (F16, _) => f16::MANTISSA_DIGITS,
            (BF16, _) => bf16::MANTISSA_DIGITS,
            (_, Op::Avg) => return fold(dtype, Op::Sum, &sources, &[]),
            (_, op) => return fold(dtype, op, &sources, &factors),
        };
        // For an average it is the host's mean, which counts once for each of its ranks.
        let weight = if case.op == Op::Avg { ranks.len() as f32 * scale } else { 1.0 };
        convert(&fold_to_f32(dtype, case.op, &sources, &factors), |x| round_to(digits, x) * weight)
    };
    let hosts: Vec<_> = (0..map.hosts()).map(on_host).collect();
    let wide = if matches!(dtype, F16 | BF16) { F32 } else { dtype };
    let all = fold(wide, if case.op == Op::Product { case.op } else { Op::Sum }, &hosts, &[]);
    let half_divisor = if case.op == Op::Avg { size as f32 * scale } else { 1.0 };
    match (dtype, case.op) {
        (F16, _) => convert(&all, |x: f32| f16::from_f32(x / half_divisor)),
        (BF16, _) => convert(&all, |x: f32| bf16::from_f32(x / half_divisor)),
        (F32 | C64, Op::Avg) => convert(&all, |sum: f32| sum / size as f32),
        (_, Op::Avg) => convert(&all, |sum: f64| sum / size as f64),
        _ => all,
    }
}

fn convert<A: Pod, B: Pod>(bytes: &[u8], change: impl Fn(A) -> B) -> Vec<u8> {
    let mut result = Vec::new();
    for element in bytes.chunks(size_of::<A>()) {
        result.extend_from_slice(bytes_of(&change(pod_read_unaligned(element))));
    }
    result
}
