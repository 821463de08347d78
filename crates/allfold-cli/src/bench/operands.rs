//! The buffers of one call, and the call itself, for each kind of memory.

use std::ops::Deref;
use std::time::{Duration, Instant};

use allfold::{Buffer, Group, Op, Queue, Split::Even};
use anyhow::{Context, Result};

use super::args::Collective;
use super::case::{Case, ROOT};
use super::element::Sample;

const TAG: u64 = 0;

/// In place, the input and the output overlap.
pub trait Operands<T> {
    /// Whether timed calls get fresh data, which keeps it from overflowing.
    const IS_REFILLED: bool = true;

    /// `fill` must write every element.
    fn fill_input(&mut self, case: &Case, fill: impl FnOnce(&mut [T])) -> Result<()>;
    fn clear_output(&mut self, case: &Case) -> Result<()>;
    fn output(&self, case: &Case) -> Result<impl Deref<Target = [T]>>;
    /// Makes the call and waits for its end. Only reductions use `op`.
    fn call(&mut self, group: &Group, case: &Case, op: Op) -> allfold::Result<()>;

    fn time(&mut self, calls: impl FnOnce(&mut Self) -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        calls(self)?;
        Ok(start.elapsed())
    }
}

/// Ordinary heap memory, for blocking calls.
pub enum Private<T> {
    InPlace(Vec<T>),
    OutOfPlace { input: Vec<T>, output: Vec<T> },
}

impl<T: Sample> Private<T> {
    pub fn new(case: &Case) -> Result<Self> {
        Ok(if case.in_place {
            Self::InPlace(allocate(case.len)?)
        } else {
            Self::OutOfPlace {
                input: allocate(case.input().len())?,
                output: allocate(case.output().len())?,
            }
        })
    }
}

impl<T: Sample> Operands<T> for Private<T> {
    fn fill_input(&mut self, case: &Case, fill: impl FnOnce(&mut [T])) -> Result<()> {
        fill(match self {
            Self::InPlace(data) => &mut data[case.input()],
            Self::OutOfPlace { input, .. } => input,
        });
        Ok(())
    }

    fn clear_output(&mut self, case: &Case) -> Result<()> {
        match self {
            Self::InPlace(data) => data[case.output()].fill(T::default()),
            Self::OutOfPlace { output, .. } => output.fill(T::default()),
        }
        Ok(())
    }

    fn output(&self, case: &Case) -> Result<impl Deref<Target = [T]>> {
        Ok(match self {
            Self::InPlace(data) => &data[case.output()],
            Self::OutOfPlace { output, .. } => &output[..],
        })
    }

    fn call(&mut self, group: &Group, case: &Case, op: Op) -> allfold::Result<()> {
        match self {
            Self::InPlace(data) => call_in_place(group, case, op, data),
            Self::OutOfPlace { input, output } => call_into(group, case, op, input, output),
        }
    }
}

pub fn allocate<T: Sample>(len: usize) -> Result<Vec<T>> {
    let mut data = Vec::new();
    data.try_reserve_exact(len).context("cannot allocate the buffer")?;
    data.resize(len, T::default());
    Ok(data)
}

fn call_in_place<T: Sample>(
    group: &Group,
    case: &Case,
    op: Op,
    data: &mut [T],
) -> allfold::Result<()> {
    match case.collective {
        Collective::AllReduce => group.all_reduce(data, op),
        Collective::Reduce => group.reduce(data, op, ROOT),
        Collective::ReduceScatter => group.reduce_scatter(data, op, Even),
        Collective::AllGather => group.all_gather(data, Even),
        Collective::Broadcast => group.broadcast(data, ROOT),
        Collective::Gather => group.gather(&mut data[case.output()], Even, ROOT),
        Collective::Scatter => group.scatter(&mut data[case.input()], Even, ROOT),
        Collective::AllToAll => group.all_to_all(data, Even),
        Collective::Barrier => group.barrier(),
        Collective::SendRecv => unreachable!("send-recv is never in place"),
    }
}

fn call_into<T: Sample>(
    group: &Group,
    case: &Case,
    op: Op,
    input: &[T],
    output: &mut [T],
) -> allfold::Result<()> {
    match case.collective {
        Collective::AllReduce => group.all_reduce_into(input, output, op),
        Collective::Reduce => group.reduce_into(input, output, op, ROOT),
        Collective::ReduceScatter => group.reduce_scatter_into(input, output, op, Even),
        Collective::AllGather => group.all_gather_into(input, output, Even),
        Collective::Broadcast => group.broadcast_into(input, output, ROOT),
        Collective::Gather => group.gather_into(input, output, Even, ROOT),
        Collective::Scatter => group.scatter_into(input, output, Even, ROOT),
        Collective::AllToAll => group.all_to_all_into(input, Even, output, Even),
        Collective::Barrier => group.barrier(),
        // A large send blocks until it is received, so not every rank can send first.
        Collective::SendRecv if case.rank.is_multiple_of(2) => {
            group.send(input, case.next(), TAG)?;
            group.recv(output, case.previous(), TAG).map(drop)
        }
        Collective::SendRecv => {
            group.recv(output, case.previous(), TAG)?;
            group.send(input, case.next(), TAG)
        }
    }
}

/// The group's shared memory, for queued calls.
pub struct Shared<T: Sample>(Buffers<T>);

impl<T: Sample> Shared<T> {
    pub fn new(group: &Group, case: &Case) -> Result<Self> {
        Buffers::new(case, |len| group.alloc(len)).map(Self)
    }
}

impl<T: Sample> Operands<T> for Shared<T> {
    fn fill_input(&mut self, _: &Case, fill: impl FnOnce(&mut [T])) -> Result<()> {
        fill(&mut self.0.input.try_borrow_mut()?);
        Ok(())
    }

    fn clear_output(&mut self, _: &Case) -> Result<()> {
        self.0.output.try_borrow_mut()?.fill(T::default());
        Ok(())
    }

    fn output(&self, _: &Case) -> Result<impl Deref<Target = [T]>> {
        Ok(self.0.output.try_borrow()?)
    }

    fn call(&mut self, group: &Group, case: &Case, op: Op) -> allfold::Result<()> {
        self.0.call(group.queue(), case, op)
    }
}

/// The operands of a queued call, in any memory.
pub struct Buffers<T: Sample> {
    pub input: Buffer<T>,
    pub output: Buffer<T>,
}

impl<T: Sample> Buffers<T> {
    pub fn new(case: &Case, alloc: impl Fn(usize) -> allfold::Result<Buffer<T>>) -> Result<Self> {
        Ok(if case.in_place {
            let data = alloc(case.len)?;
            Self { input: data.slice(case.input())?, output: data.slice(case.output())? }
        } else {
            Self { input: alloc(case.input().len())?, output: alloc(case.output().len())? }
        })
    }

    /// Queues the call, and waits for it at once.
    pub fn call(&self, queue: Queue<'_>, case: &Case, op: Op) -> allfold::Result<()> {
        let Self { input, output } = self;
        let work = match case.collective {
            Collective::AllReduce => queue.all_reduce(input, output, op),
            Collective::Reduce => queue.reduce(input, output, op, ROOT),
            Collective::ReduceScatter => queue.reduce_scatter(input, output, op, Even),
            Collective::AllGather => queue.all_gather(input, output, Even),
            Collective::Broadcast => queue.broadcast(input, output, ROOT),
            Collective::Gather => queue.gather(input, output, Even, ROOT),
            Collective::Scatter => queue.scatter(input, output, Even, ROOT),
            Collective::AllToAll => queue.all_to_all(input, Even, output, Even),
            Collective::Barrier => queue.barrier(),
            Collective::SendRecv => {
                let sent = queue.send(input, case.next(), TAG)?;
                queue.recv(output, case.previous(), TAG)?.wait()?;
                Ok(sent)
            }
        };
        work?.wait()
    }
}
