//! What each rank does: check, time and check again, at each size.

use std::io;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use allfold::{Group, Op};
use anyhow::{Context, Result};

use super::args::{Args, Memory};
use super::case::Case;
use super::element::Sample;
use super::operands::{Operands, Private, Shared};
use super::report::Report;
use super::timing::{self, Timing};
use super::values::{self, Pattern};
use super::{check, pin};

pub fn main<T: Sample>(args: &Args) -> Result<()> {
    // Before the group forms, so that its memory and threads start out on this core.
    let pinned = pin::to_own_core();
    let group = Group::from_env()?;
    sweep::<T>(args, &group, pinned).with_context(|| format!("rank {}", group.rank()))
}

fn sweep<T: Sample>(args: &Args, group: &Group, pinned: bool) -> Result<()> {
    let mut report = (group.rank() == 0).then(|| Report::new(args, pinned));
    for &bytes in args.sizes() {
        let case = Case::new::<T>(args, bytes, group.rank(), group.size());
        let bytes = case.len.saturating_mul(size_of::<T>());
        if let Some(report) = &report {
            report.begin(bytes);
        }
        let timing = match args.memory {
            Memory::Private => measure::<T, Private<T>>(group, &case, args.duration),
            Memory::Shared => measure::<T, Shared<T>>(group, &case, args.duration),
        }
        .with_context(|| format!("{} of {bytes} bytes", args.collective))?;

        let mut reader_left = [false];
        if let Some(report) = &mut report {
            match report.row(&case, bytes, &timing) {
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

fn measure<T: Sample, O: Operands<T>>(
    group: &Group,
    case: &Case,
    duration: Duration,
) -> Result<Timing> {
    let mut trial = Trial { group, case, operands: O::new(group, case)?, element: PhantomData };
    trial.checked_call(0)?;
    let pattern = Pattern::of_rank(case.op, 0, case.rank);
    let timing = timing::measure(duration, |calls| trial.batch(&pattern, calls))?;
    // Other data, so that nothing left over from the timed calls can pass for the result.
    trial.checked_call(1)?;
    // No figure is printed until every rank has passed its checks.
    group.barrier()?;
    Ok(timing)
}

struct Trial<'a, T, O> {
    group: &'a Group,
    case: &'a Case,
    operands: O,
    element: PhantomData<T>,
}

impl<T: Sample, O: Operands<T>> Trial<'_, T, O> {
    fn checked_call(&mut self, seed: u32) -> Result<()> {
        let case = self.case;
        self.operands.output(case)?.fill(T::default());
        self.batch(&Pattern::of_rank(case.op, seed, case.rank), 1)?;
        check::output(case, seed, &self.operands.output(case)?)
    }

    /// Makes `calls` calls back to back, and returns the time that the slowest rank took.
    fn batch(&mut self, pattern: &Pattern<T>, calls: u64) -> Result<Duration> {
        let Self { group, case, operands, .. } = self;
        let op = case.op.map_or(Op::Sum, |op| op.for_ranks(case.ranks));
        let calls_per_fill = values::calls_per_fill::<T>(case);
        let fill = |operands: &mut O| {
            let input = operands.input(case);
            input.map(|mut input| pattern.fill(&mut input, case.input().start))
        };

        fill(operands)?;
        group.barrier()?;
        let start = Instant::now();
        let mut calls_left_in_data = calls_per_fill;
        for _ in 0..calls {
            if calls_left_in_data == 0 {
                fill(operands)?;
                calls_left_in_data = calls_per_fill;
            }
            operands.call(group, case, op)?;
            calls_left_in_data -= 1;
        }
        let mut seconds = [start.elapsed().as_secs_f64()];

        group.all_reduce(&mut seconds, Op::Max)?;
        Ok(Duration::try_from_secs_f64(seconds[0])?)
    }
}
