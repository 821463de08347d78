//! One random collective: what each rank passes, and what its memory must hold afterwards.
//!
//! A case is made and checked as bytes. Only the call is compiled for each element type. The CUDA
//! tests share this file, with a `call` module of their own.

use std::fmt;
use std::ops::Range;

use allfold::{Buffer, Complex, Element, Op, Queue, Result, Split, Work, bf16, f16};
use fastrand::Rng;

use crate::call::{Caller, start};
use crate::reference::{Model, OPS, Particle};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Gather,
    Scatter,
    AllToAll,
}
use Collective::*;

pub const COLLECTIVES: [Collective; 8] =
    [AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, Gather, Scatter, AllToAll];

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    pub fn has_blocks(self) -> bool {
        !matches!(self, AllReduce | Reduce | Broadcast)
    }
}

/// Waits for a call, and returns the whole of its storages.
pub type Finish = Box<dyn FnOnce() -> Result<Vec<Vec<u8>>>>;

type Reducer = fn(&[Op], &[Vec<u8>], &[usize]) -> Vec<u8>;

pub struct Type {
    name: &'static str,
    pub size: usize,
    pub supports: fn(Op) -> bool,
    random: fn(&mut Rng, usize) -> Vec<u8>,
    reduce: Reducer,
    level_nans: fn(&mut [u8]),
    start: fn(&Caller, &Part) -> Result<Finish>,
}

macro_rules! types {
    ($($type:ty),*) => {[$(Type {
        name: stringify!($type),
        size: size_of::<$type>(),
        supports: <$type>::supports,
        random: <$type>::random,
        reduce: <$type>::reduce,
        level_nans: <$type>::level_nans,
        start: start::<$type>,
    }),*]};
}

#[rustfmt::skip]
pub static TYPES: [Type; 16] = types![
    f16, bf16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64,
    bool, Complex<f32>, Complex<f64>, Particle
];

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Which memory the ranks use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Heap,
    /// Contiguous and in async calls, so that peers use it in place.
    Shared,
    Mixed,
    #[allow(dead_code, reason = "only the CUDA tests ask for it")]
    Device,
}

/// What a test decides. The rest of a case is drawn.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub size: usize,
    /// Of each rank. Empty for one host.
    pub hosts: &'static [usize],
    pub collective: Collective,
    pub element: &'static Type,
    pub op: Op,
    pub root: usize,
    /// Of the operand; or if it has blocks, of the longest.
    pub len: usize,
    pub is_even: bool,
    pub memory: Memory,
}

impl Recipe {
    /// For a `len` of zero.
    pub fn random(rng: &mut Rng, size: usize, collective: Collective) -> Self {
        let (element, op) = loop {
            let (element, op) = (&TYPES[rng.usize(..TYPES.len())], OPS[rng.usize(..OPS.len())]);
            if !collective.reduces() || (element.supports)(op) {
                break (element, op);
            }
        };
        let memory = [Memory::Heap, Memory::Shared, Memory::Mixed][rng.usize(..3)];
        let (root, is_even) = (rng.usize(..size), rng.bool());
        Self { size, hosts: &[], collective, element, op, root, len: 0, is_even, memory }
    }
}

/// A view of a storage, in elements.
#[derive(Clone, Debug)]
pub struct View {
    pub first: usize,
    pub axes: Vec<(usize, isize)>,
}

impl View {
    /// Returns a view of `len` elements, and the length of a storage with room around it.
    fn random(rng: &mut Rng, len: usize, most_axes: usize) -> (Self, usize) {
        let rows = (2..8).rev().find(|&rows| len.is_multiple_of(rows)).unwrap_or(1);
        let (columns, wide) = (len / rows, (len / rows) as isize);
        let axes = match rng.usize(..[1, 4, 7][most_axes]) {
            0 => vec![(len, 1)],
            1 => vec![(len, 2)],
            2 => vec![(len, -1)],
            3 => vec![(len, -3)],
            4 => vec![(columns, 1), (rows, wide)],
            5 => vec![(rows, wide + 3), (columns, 1)],
            _ => vec![(columns, -(rows as isize + 1)), (rows, 1)],
        };
        let reaches = axes.iter().map(|&(len, step)| len.saturating_sub(1) as isize * step);
        let below: isize = reaches.clone().map(|reach| -reach.min(0)).sum();
        let above: isize = reaches.map(|reach| reach.max(0)).sum();
        let first = below as usize + rng.usize(..5);
        (Self { first, axes }, first + above as usize + rng.usize(1..5))
    }

    /// Where each element is in the storage.
    pub fn indices(&self) -> Vec<usize> {
        let mut indices = vec![self.first];
        for &(len, stride) in &self.axes {
            let mut inner = Vec::with_capacity(indices.len() * len);
            for start in indices {
                inner.extend((0..len as isize).map(|i| start.wrapping_add_signed(i * stride)));
            }
            indices = inner;
        }
        indices
    }
}

/// Some of a view's elements.
#[derive(Clone, Debug)]
struct Operand {
    storage: usize,
    view: View,
    range: Range<usize>,
}

impl Operand {
    fn write(&self, storages: &mut [Vec<u8>], unit: usize, bytes: &[u8]) {
        let storage = &mut storages[self.storage];
        if let [(_, 1)] = self.view.axes[..] {
            let at = (self.view.first + self.range.start) * unit;
            return storage[at..at + bytes.len()].copy_from_slice(bytes);
        }
        let indices = self.view.indices();
        for (index, element) in indices[self.range.clone()].iter().zip(bytes.chunks(unit)) {
            storage[index * unit..][..unit].copy_from_slice(element);
        }
    }
}

/// One rank's arguments.
#[derive(Debug)]
pub struct Arguments {
    pub collective: Collective,
    pub op: Op,
    pub root: usize,
    pub is_async: bool,
    pub is_in_place: bool,
    /// Where each storage is. Never `Mixed`.
    pub memories: [Memory; 2],
    /// For the input and the output. `None` is `Split::Even`.
    counts: [Option<Vec<usize>>; 2],
    operands: [Operand; 2],
}

impl Arguments {
    pub fn splits(&self) -> [Split<'_>; 2] {
        self.counts.each_ref().map(|counts| counts.as_deref().map_or(Split::Even, Split::Counts))
    }
}

pub struct Part {
    pub arguments: Arguments,
    pub before: Vec<Vec<u8>>,
    after: Vec<Vec<u8>>,
}

pub struct Case {
    pub recipe: Recipe,
    parts: Vec<Part>,
}

impl Case {
    pub fn new(rng: &mut Rng, recipe: Recipe) -> Self {
        let Recipe { size, collective, element, root, len, .. } = recipe;
        let blocks = draw_blocks(rng, &recipe);
        let input_len = |rank: usize| match collective {
            AllReduce | Reduce | Broadcast => len,
            AllGather | Gather => blocks[rank][0],
            Scatter if rank != root => blocks[root][rank],
            _ => blocks[rank].iter().sum(),
        };
        let inputs: Vec<_> = (0..size).map(|rank| (element.random)(rng, input_len(rank))).collect();
        let own_op = |_| match recipe.op {
            Op::PremulSum(_) => Op::PremulSum(rng.f64() * 4.0 - 2.0),
            op => op,
        };
        let ops: Vec<_> = (0..size).map(own_op).collect();
        let folded = if collective.reduces() {
            (element.reduce)(&ops, &inputs, recipe.hosts)
        } else {
            vec![]
        };

        let block = |bytes: &[u8], from: usize, to: usize| {
            let start: usize = blocks[from][..to].iter().sum();
            bytes[start * element.size..][..blocks[from][to] * element.size].to_vec()
        };
        let output = |rank: usize| match collective {
            Reduce | Gather if rank != root => None,
            AllReduce | Reduce => Some(folded.clone()),
            ReduceScatter => Some(block(&folded, rank, rank)),
            AllGather | Gather => Some(inputs.concat()),
            Broadcast => Some(inputs[root].clone()),
            Scatter => Some(block(&inputs[root], root, rank)),
            AllToAll => {
                let taken = (0..size).map(|from| block(&inputs[from], from, rank));
                Some(taken.collect::<Vec<_>>().concat())
            }
        };
        let part = |rank: usize| {
            let counts = [blocks[rank].clone(), blocks.iter().map(|row| row[rank]).collect()];
            Part::new(rng, &recipe, rank, ops[rank], counts, &inputs[rank], output(rank))
        };
        Self { recipe, parts: (0..size).map(part).collect() }
    }

    /// Makes this rank's call. The result waits for it, and says what is wrong.
    pub fn start(&self, caller: &Caller) -> impl FnOnce() -> Result<(), String> {
        let (element, part) = (self.recipe.element, &self.parts[caller.rank()]);
        let finish = (element.start)(caller, part);
        move || {
            let storages = finish.and_then(|finish| finish()).map_err(|error| error.to_string())?;
            for (index, (mut found, expected)) in storages.into_iter().zip(&part.after).enumerate()
            {
                if found == *expected {
                    continue;
                }
                let mut expected = expected.clone();
                if self.recipe.collective.reduces() {
                    (element.level_nans)(&mut found);
                    (element.level_nans)(&mut expected);
                }
                let pairs = found.chunks(element.size).zip(expected.chunks(element.size));
                if let Some((at, (found, expected))) = pairs.enumerate().find(|(_, (a, b))| a != b)
                {
                    return Err(format!(
                        "element {at} of storage {index} is {found:02x?}, not {expected:02x?}"
                    ));
                }
            }
            Ok(())
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.recipe)?;
        self.parts.iter().try_for_each(|part| write!(f, "\n  {:?}", part.arguments))
    }
}

/// How many elements each rank has for each other.
fn draw_blocks(rng: &mut Rng, recipe: &Recipe) -> Vec<Vec<usize>> {
    let Recipe { size, len, .. } = *recipe;
    // Only an all-to-all that gives each rank as much as it takes from it can be in place.
    let is_symmetric = rng.bool();
    let draw = |_| match rng.u8(..4) {
        _ if recipe.is_even => len,
        0 => 0,
        1 => rng.usize(..=len),
        _ => len,
    };
    let drawn: Vec<_> = (0..size * size).map(draw).collect();
    let block = |from: usize, to: usize| match recipe.collective {
        AllGather | Gather => drawn[from],
        AllToAll if is_symmetric => drawn[from.min(to) * size + from.max(to)],
        AllToAll => drawn[from * size + to],
        _ => drawn[to],
    };
    (0..size).map(|from| (0..size).map(|to| block(from, to)).collect()).collect()
}

impl Part {
    /// `output` is `None` on a rank that gets no result.
    fn new(
        rng: &mut Rng,
        recipe: &Recipe,
        rank: usize,
        op: Op,
        counts: [Vec<usize>; 2],
        input: &[u8],
        output: Option<Vec<u8>>,
    ) -> Self {
        let Recipe { collective, element, root, memory, .. } = *recipe;
        let is_async = matches!(memory, Memory::Shared | Memory::Device) || rng.bool();
        let is_in_place = rng.bool() && (collective != AllToAll || counts[0] == counts[1]);
        let memories = [(); 2].map(|()| match memory {
            Memory::Mixed if rng.bool() => Memory::Shared,
            Memory::Mixed => Memory::Heap,
            memory => memory,
        });
        let lens = [input.len(), output.as_ref().map_or(input.len(), Vec::len)];
        let mut ranges = lens.map(|bytes| 0..bytes / element.size);
        let mut before = Vec::new();
        let mut allocate = |len: usize, most_axes: usize| {
            let is_strided = is_async && memory != Memory::Shared && rng.bool();
            let (view, room) = View::random(rng, len, if is_strided { most_axes } else { 0 });
            let mut filler = (element.random)(rng, room.min(61)).repeat(room.div_ceil(61));
            filler.truncate(room * element.size);
            before.push(filler);
            Operand { storage: before.len() - 1, view, range: 0..len }
        };
        let operands = if is_in_place {
            let own = |counts: &[usize]| {
                let start = counts[..rank].iter().sum();
                start..start + counts[rank]
            };
            let whole = allocate(
                ranges[0].end.max(ranges[1].end),
                if ranges[0] == ranges[1] { 2 } else { 1 },
            );
            match (collective, rank == root) {
                (AllGather, _) | (Gather, true) => ranges[0] = own(&counts[1]),
                (ReduceScatter, _) | (Scatter, true) => ranges[1] = own(&counts[0]),
                _ => {}
            }
            ranges.map(|range| Operand { range, ..whole.clone() })
        } else {
            ranges.map(|range| allocate(range.end, 2))
        };
        operands[0].write(&mut before, element.size, input);
        let mut after = before.clone();
        if let Some(output) = output {
            operands[1].write(&mut after, element.size, &output);
        }
        let counts = counts.map(|counts| {
            let says_even = counts.iter().all(|&count| count == counts[0]) && rng.bool();
            (!says_even).then_some(counts)
        });
        let arguments =
            Arguments { collective, op, root, is_async, is_in_place, memories, counts, operands };
        Self { arguments, before, after }
    }
}

/// The whole of the input's view, the input and the output.
pub fn views<T: Element>(arguments: &Arguments, storages: &[Buffer<T>]) -> Result<[Buffer<T>; 3]> {
    let view = |operand: &Operand| {
        storages[operand.storage].strided(operand.view.first, &operand.view.axes)
    };
    let [input, output] = &arguments.operands;
    let whole = view(input)?;
    let (input, output) =
        (whole.slice(input.range.clone())?, view(output)?.slice(output.range.clone())?);
    Ok([whole, input, output])
}

pub fn finish<T: Element>(work: Option<Work>, storages: Vec<Buffer<T>>) -> Finish {
    Box::new(move || {
        work.as_ref().map_or(Ok(()), Work::wait)?;
        let mut contents = Vec::new();
        for storage in storages {
            contents.push(bytemuck::cast_slice::<T, u8>(&storage.try_borrow()?).to_vec());
        }
        Ok(contents)
    })
}

pub fn queue<T: Element>(
    queue: Queue<'_>,
    arguments: &Arguments,
    input: &Buffer<T>,
    output: &Buffer<T>,
) -> Result<Work> {
    let (Arguments { op, root, .. }, [given, taken]) = (arguments, arguments.splits());
    match arguments.collective {
        AllReduce => queue.all_reduce(input, output, *op),
        Reduce => queue.reduce(input, output, *op, *root),
        ReduceScatter => queue.reduce_scatter(input, output, *op, given),
        AllGather => queue.all_gather(input, output, taken),
        Broadcast => queue.broadcast(input, output, *root),
        Gather => queue.gather(input, output, taken, *root),
        Scatter => queue.scatter(input, output, given, *root),
        AllToAll => queue.all_to_all(input, given, output, taken),
    }
}
