//! The buffers of one call, and the call itself, for each kind of memory.

use std::ops::Deref;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use allfold::{Buffer, Group, Op, Queue, Split::Even, Work};
use anyhow::{Context, Result};

use super::args::Collective;
use super::case::Case;
use super::element::Sample;
use super::floor;

const TAG: u64 = 0;

/// The arguments of one call, for the collectives that take them.
#[derive(Clone, Copy)]
pub struct CallArgs {
    pub op: Op,
    pub root: usize,
}

/// The input and output of a measured call, in one kind of memory. In place, the two overlap.
pub trait Operands<T> {
    /// Whether each timed call gets fresh data. If not, the calls run back to back.
    const IS_REFILLED: bool = true;

    /// `fill` must write every element.
    fn fill_input(&mut self, case: &Case, fill: impl FnOnce(&mut [T])) -> Result<()>;
    fn clear_output(&mut self, case: &Case) -> Result<()>;
    fn output(&self, case: &Case) -> Result<impl Deref<Target = [T]>>;
    /// Makes the call and waits for its end.
    fn call(&mut self, group: &Group, case: &Case, call: CallArgs) -> Result<()>;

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

    fn call(&mut self, group: &Group, case: &Case, call: CallArgs) -> Result<()> {
        match self {
            Self::InPlace(data) => call_in_place(group, case, call, data)?,
            Self::OutOfPlace { input, output } => call_into(group, case, call, input, output)?,
        }
        if let Some(pause) = case.pause {
            thread::sleep(pause);
        }
        Ok(())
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
    CallArgs { op, root }: CallArgs,
    data: &mut [T],
) -> allfold::Result<()> {
    match case.collective {
        Collective::AllReduce => group.all_reduce(data, op),
        Collective::Reduce => group.reduce(data, op, root),
        Collective::ReduceScatter => group.reduce_scatter(data, op, Even),
        Collective::AllGather => group.all_gather(data, Even),
        Collective::Broadcast => group.broadcast(data, root),
        Collective::Gather => group.gather(&mut data[case.output()], Even, root),
        Collective::Scatter => group.scatter(&mut data[case.input()], Even, root),
        Collective::AllToAll => group.all_to_all(data, Even),
        Collective::Barrier => group.barrier(),
        Collective::SendRecv => unreachable!("send-recv is never in place"),
        Collective::Floor => {
            floor::in_place(data);
            Ok(())
        }
    }
}

fn call_into<T: Sample>(
    group: &Group,
    case: &Case,
    CallArgs { op, root }: CallArgs,
    input: &[T],
    output: &mut [T],
) -> allfold::Result<()> {
    match case.collective {
        Collective::AllReduce => group.all_reduce_into(input, output, op),
        Collective::Reduce => group.reduce_into(input, output, op, root),
        Collective::ReduceScatter => group.reduce_scatter_into(input, output, op, Even),
        Collective::AllGather => group.all_gather_into(input, output, Even),
        Collective::Broadcast => group.broadcast_into(input, output, root),
        Collective::Gather => group.gather_into(input, output, Even, root),
        Collective::Scatter => group.scatter_into(input, output, Even, root),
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
        Collective::Floor => {
            output.copy_from_slice(input);
            Ok(())
        }
    }
}

/// Host memory, for queued calls.
pub struct Queued<T: Sample>(Buffers<T>);

impl<T: Sample> Queued<T> {
    pub fn private(case: &Case) -> Result<Self> {
        Buffers::new(case, |len| Ok(allocate(len)?.into())).map(Self)
    }

    pub fn shared(group: &Group, case: &Case) -> Result<Self> {
        Buffers::new(case, |len| Ok(group.alloc(len)?)).map(Self)
    }
}

impl<T: Sample> Operands<T> for Queued<T> {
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

    fn call(&mut self, group: &Group, case: &Case, call: CallArgs) -> Result<()> {
        self.0.call(group.queue(), case, call)
    }
}

/// The operands of a queued call, in any memory.
pub struct Buffers<T: Sample> {
    pub input: Buffer<T>,
    pub output: Buffer<T>,
}

impl<T: Sample> Buffers<T> {
    pub fn new(case: &Case, alloc: impl Fn(usize) -> Result<Buffer<T>>) -> Result<Self> {
        Ok(if case.in_place {
            let data = alloc(case.len)?;
            Self { input: data.slice(case.input())?, output: data.slice(case.output())? }
        } else {
            Self { input: alloc(case.input().len())?, output: alloc(case.output().len())? }
        })
    }

    /// Queues the call. Without a pause, it is waited for at once.
    pub fn call(
        &self,
        queue: Queue<'_>,
        case: &Case,
        CallArgs { op, root }: CallArgs,
    ) -> Result<()> {
        let Self { input, output } = self;
        let work = match case.collective {
            Collective::AllReduce => queue.all_reduce(input, output, op),
            Collective::Reduce => queue.reduce(input, output, op, root),
            Collective::ReduceScatter => queue.reduce_scatter(input, output, op, Even),
            Collective::AllGather => queue.all_gather(input, output, Even),
            Collective::Broadcast => queue.broadcast(input, output, root),
            Collective::Gather => queue.gather(input, output, Even, root),
            Collective::Scatter => queue.scatter(input, output, Even, root),
            Collective::AllToAll => queue.all_to_all(input, Even, output, Even),
            Collective::Barrier => queue.barrier(),
            Collective::SendRecv => {
                let sent = queue.send(input, case.next(), TAG)?;
                queue.recv(output, case.previous(), TAG)?.wait()?;
                Ok(sent)
            }
            Collective::Floor => return self.run_floor(case),
        }?;
        match case.pause {
            None => Ok(work.wait()?),
            Some(pause) => sleep_until_done(&work, pause),
        }
    }

    fn run_floor(&self, case: &Case) -> Result<()> {
        let mut output = self.output.try_borrow_mut()?;
        if case.in_place {
            floor::in_place(&mut output);
        } else {
            output.copy_from_slice(&self.input.try_borrow()?);
        }
        Ok(())
    }
}

/// Sleeps for `pause`, and then until a callback reports that the call has ended. It neither waits
/// on the handle nor polls it, since either might run the call on this thread.
fn sleep_until_done(work: &Work, pause: Duration) -> Result<()> {
    let (tell, ended) = mpsc::channel();
    work.on_done(move |outcome| drop(tell.send(outcome)));
    thread::sleep(pause);
    Ok(ended.recv()??)
}
