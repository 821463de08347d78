//! `allfold bench`: times a collective at several sizes, through the public API.
//!
//! The command starts copies of itself with `--join`, one for each rank.
//!
//! Two other programs copy the method here, so change them together with it.
//! `bench/drivers/mpi_driver.c` gives the MPIs the same data and timing as `values` and `timing`
//! give allfold, and `cuda/rival.py` gives Gloo and NCCL the same timing.

mod args;
mod case;
mod check;
mod cuda;
mod element;
mod floor;
mod operands;
mod pin;
mod report;
mod sweep;
mod text;
mod timing;
mod values;

use std::ffi::OsString;

use allfold::{Complex, Group, bf16, f16};
use anyhow::{Context, Result, ensure};

pub use self::args::Args;
use self::args::{Collective, DeviceKind, Dtype};
use self::case::Case;
use self::element::Sample;
use crate::run;

/// `words` is the command line from which `args` were parsed, after `bench`.
pub fn main(args: &Args, words: &[OsString], itself: &[OsString]) -> Result<u8> {
    let main = match args.dtype {
        Dtype::F16 => typed_main::<f16>,
        Dtype::Bf16 => typed_main::<bf16>,
        Dtype::F32 => typed_main::<f32>,
        Dtype::F64 => typed_main::<f64>,
        Dtype::I8 => typed_main::<i8>,
        Dtype::I16 => typed_main::<i16>,
        Dtype::I32 => typed_main::<i32>,
        Dtype::I64 => typed_main::<i64>,
        Dtype::U8 => typed_main::<u8>,
        Dtype::U16 => typed_main::<u16>,
        Dtype::U32 => typed_main::<u32>,
        Dtype::U64 => typed_main::<u64>,
        Dtype::Bool => typed_main::<bool>,
        Dtype::Complex64 => typed_main::<Complex<f32>>,
        Dtype::Complex128 => typed_main::<Complex<f64>>,
    };
    main(args, words, itself)
}

fn typed_main<T: Sample>(args: &Args, words: &[OsString], itself: &[OsString]) -> Result<u8> {
    let is_cuda = args.device == DeviceKind::Cuda;
    ensure!(!is_cuda || args.memory.is_none(), "--memory does not go with --device cuda");
    ensure!(is_cuda || args.fold.is_empty(), "--fold needs --device cuda");
    let is_floor = args.collectives.contains(&Collective::Floor);
    ensure!(!is_cuda || !is_floor, "floor does not go with --device cuda");
    let can_rotate = |it: &Collective| matches!(it, Collective::Broadcast | Collective::Reduce);
    ensure!(
        !args.rotate_root || (!is_cuda && args.collectives.iter().all(can_rotate)),
        "--rotate-root goes only with broadcast and reduce, on the CPU"
    );
    if args.join {
        sweep::main::<T>(args)?;
        return Ok(0);
    }
    if !args.fold.is_empty() {
        check_op::<T>(args)?;
        cuda::fold::main::<T>(args)?;
        return Ok(0);
    }
    let cases = Case::all::<T>(args, 0, args.ranks);
    refuse_early::<T>(args, &cases)?;
    let mut command = [itself, &["bench".into(), "--join".into()]].concat();
    if is_cuda {
        let rivals = cuda::rivals::measure(args, &cases, cuda::count_gpus()?, itself);
        command.push(format!("--rivals={}", serde_json::to_string(&rivals)?).into());
    }
    command.extend_from_slice(words);
    run::unlabelled(args.ranks, command, itself)
}

/// Rejects bad options before any rank starts, so that the error is printed once, not by each rank.
fn refuse_early<T: Sample>(args: &Args, cases: &[Case]) -> Result<()> {
    ensure!(
        !args.collectives.contains(&Collective::SendRecv) || args.ranks > 1,
        "send-recv needs at least 2 ranks"
    );

    let elements = |case: &Case| case.len as f64 * if case.in_place { 1.0 } else { 2.0 };
    let largest = cases.iter().map(elements).fold(0.0, f64::max);
    let system = rustix::system::sysinfo();
    let memory = system.totalram as f64 * f64::from(system.mem_unit);
    let needed = largest * (size_of::<T>() * args.ranks) as f64;
    let gib = |bytes: f64| bytes / f64::from(1 << 30);
    ensure!(
        needed < memory,
        "--sizes needs {:.1} GiB of memory on {} ranks, and this machine has {:.1} GiB",
        gib(needed),
        args.ranks,
        gib(memory)
    );

    if cases.iter().any(|case| case.op.is_some()) {
        check_op::<T>(args)?;
    }
    Ok(())
}

/// The library knows which reductions each type has, so this asks a group of one.
fn check_op<T: Sample>(args: &Args) -> Result<()> {
    for group in Group::builder().threads(1)? {
        group
            .all_reduce(&mut [T::default()], args.op.for_ranks(args.ranks))
            .with_context(|| format!("--op {} does not go with --dtype {}", args.op, args.dtype))?;
    }
    Ok(())
}
