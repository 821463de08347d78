//! What each rank does: check, time and check again, at each size.

use std::io;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use allfold::{Group, Op};
use anyhow::{Context, Result};

use super::args::{Args, DeviceKind, Memory};
use super::case::{Case, ROOT};
use super::cuda::{Gpu, OnGpu};
use super::element::Sample;
use super::operands::{CallArgs, Operands, Private, Queued};
use super::report::ResultPrinter;
use super::timing::{self, Batch, Timing};
use super::values::Pattern;
use super::{check, floor, pin};

pub fn main<T: Sample>(args: &Args) -> Result<()> {
    // Before the group forms, so that its memory and threads start out on this core. CUDA's
    // driver has threads of its own, which should not have to share it.
    let pinned = args.device == DeviceKind::Cpu && pin::to_own_cores();
    let group = Group::from_env()?;
    sweep::<T>(args, &group, pinned).with_context(|| format!("rank {}", group.rank()))
}

fn sweep<T: Sample>(args: &Args, group: &Group, pinned: bool) -> Result<()> {
    let gpu = (args.device == DeviceKind::Cuda).then(|| Gpu::of_rank(group.rank())).transpose()?;
    let cases = Case::all::<T>(args, group.rank(), group.size());
    let report = (group.rank() == 0).then(|| ResultPrinter::new(args, cases.len(), pinned));
    let mut report = report.transpose()?;
    for case in &cases {
        let bytes = case.len.saturating_mul(size_of::<T>());
        if let Some(report) = &report {
            report.begin(bytes);
        }
        let timing = measure::<T>(args, group, gpu.as_ref(), case)
            .with_context(|| format!("{} of {bytes} bytes", case.collective))?;

        let mut reader_left = [false];
        if let Some(report) = &mut report {
            // The other ranks wait in the broadcast below, and leave the GPU alone.
            let baseline = gpu.as_ref().map(|gpu| gpu.baseline(bytes)).transpose()?;
            match report.row(case, bytes, &timing, baseline) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => reader_left = [true],
                outcome => outcome.context("cannot write the results")?,
            }
        }
        group.broadcast(&mut reader_left, 0)?;
        if reader_left == [true] {
            break;
        }
    }
    Ok(group.shutdown()?)
}

fn measure<T: Sample>(
    args: &Args,
    group: &Group,
    gpu: Option<&Gpu>,
    case: &Case,
) -> Result<Timing> {
    let time = args.duration;
    match (gpu, args.memory.unwrap_or_default()) {
        (Some(gpu), _) => Trial::run(group, case, time, OnGpu::<T>::new(gpu, case)?),
        (None, Memory::Private) if args.queued => {
            Trial::run(group, case, time, Queued::<T>::private(case)?)
        }
        (None, Memory::Private) => Trial::run(group, case, time, Private::<T>::new(case)?),
        (None, Memory::Shared) => Trial::run(group, case, time, Queued::<T>::shared(group, case)?),
    }
}

struct Trial<'a, T, O> {
    group: &'a Group,
    case: &'a Case,
    operands: O,
    element: PhantomData<T>,
}

impl<'a, T: Sample, O: Operands<T>> Trial<'a, T, O> {
    fn run(group: &'a Group, case: &'a Case, duration: Duration, operands: O) -> Result<Timing> {
        let mut trial = Self { group, case, operands, element: PhantomData };
        trial.checked_call(0)?;
        let pattern = O::IS_REFILLED.then(|| Pattern::of_rank(case.op, 0, case.rank));
        let turn = if case.rotates_root { case.ranks as u64 } else { 1 };
        let timing = timing::measure(duration, turn, |calls| trial.batch(pattern.as_ref(), calls))?;
        // Other data, so that nothing left over from the timed calls can pass for the result.
        trial.checked_call(1)?;
        // No figure is printed until every rank has passed its checks.
        group.barrier()?;
        Ok(timing)
    }

    fn checked_call(&mut self, seed: u32) -> Result<()> {
        let case = self.case;
        self.operands.clear_output(case)?;
        self.fresh_call(&Pattern::of_rank(case.op, seed, case.rank), 0)?;
        check::output(case, seed, &self.operands.output(case)?)
    }

    /// Makes `calls` calls. Without a `pattern`, they run back to back on what is there.
    fn batch(&mut self, pattern: Option<&Pattern<T>>, calls: u64) -> Result<Batch> {
        let (group, case, start) = (self.group, self.case, Instant::now());
        let timed = match pattern {
            Some(pattern) => (0..calls).map(|n| self.fresh_call(pattern, n)).sum::<Result<_>>()?,
            None => {
                group.barrier()?;
                let call = |operands: &mut O, n| operands.call(group, case, call_args(case, n));
                self.operands.time(|operands| (0..calls).try_for_each(|n| call(operands, n)))?
            }
        };
        let mut seconds = [timed, start.elapsed()].map(|time| time.as_secs_f64());
        group.all_reduce(&mut seconds, Op::Max)?;
        let [timed, elapsed] = seconds.map(Duration::try_from_secs_f64);
        Ok(Batch { timed: timed?, elapsed: elapsed? })
    }

    /// Writes the input, makes the call with this `number` in its batch, and reads the output, as a
    /// program would. Returns the time of the call alone.
    fn fresh_call(&mut self, pattern: &Pattern<T>, number: u64) -> Result<Duration> {
        let Self { group, case, operands, .. } = self;
        let args = call_args(case, number);
        operands.fill_input(case, |input| pattern.fill(input, case.input().start))?;
        group.barrier()?;
        let time = operands.time(|operands| operands.call(group, case, args))?;
        // Or this rank's reading and writing would slow a rank that is still in the call.
        group.barrier()?;
        floor::read(&operands.output(case)?);
        Ok(time)
    }
}

fn call_args(case: &Case, number: u64) -> CallArgs {
    CallArgs {
        op: case.op.map_or(Op::Sum, |op| op.for_ranks(case.ranks)),
        root: if case.rotates_root { (number % case.ranks as u64) as usize } else { ROOT },
    }
}
