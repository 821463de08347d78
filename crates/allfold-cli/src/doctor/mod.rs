//! `allfold doctor`: what this machine allows and, in a job, how its ranks are linked.

mod findings;
mod gpus;
mod json;
mod links;
mod pairs;

use std::ffi::OsString;

use allfold::Group;
use allfold::doctor::{examine, rank_and_size};
use anyhow::Result;

use self::json::{recv_json, send_json};
use crate::console::print;
use crate::{parse, run};

#[derive(clap::Args)]
pub struct Args {
    /// Start this many ranks on this machine, in place of a launcher
    #[arg(short = 'n', long, value_name = "N", value_parser = parse::ranks)]
    #[arg(allow_negative_numbers = true)]
    ranks: Option<usize>,

    /// Measure at most this many pairs of ranks
    #[arg(long, value_name = "N", default_value = "32")]
    pairs: usize,
}

pub fn main(args: &Args, itself: &[OsString]) -> Result<u8> {
    if let Some(ranks) = args.ranks {
        let words = ["doctor".into(), format!("--pairs={}", args.pairs).into()];
        return run::unlabelled(ranks, [itself, &words].concat(), itself);
    }
    let mut own = examine();
    own.push(gpus::finding());
    let is_healthy = own.iter().all(|finding| finding.outcome.is_ok());
    // If the launcher's variables are wrong, a finding says so.
    let (rank, size) = rank_and_size().ok().flatten().unwrap_or((0, 1));
    // Before the group forms, which may be the very thing that fails.
    if rank == 0 {
        print(&findings::table(&own))?;
    } else {
        findings::log_failures(rank, &own);
    }
    if size > 1 {
        let world = Group::from_env()?;
        if rank == 0 {
            let others =
                (1..size).map(|other| recv_json(&world, other)).collect::<Result<Vec<_>>>()?;
            print(&findings::differences(&own, &others))?;
        } else {
            send_json(&world, 0, &own)?;
        }
        links::measure_pairs(&world, args.pairs)?;
        world.shutdown()?;
    }
    Ok(if is_healthy { 0 } else { 1 })
}
