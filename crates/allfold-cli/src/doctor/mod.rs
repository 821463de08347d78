//! `allfold doctor`: what this machine allows and, in a job, how its ranks are linked.

mod findings;
mod gpus;
mod links;
mod pairs;

use std::ffi::OsString;
use std::io::{self, Write};

use allfold::Group;
use allfold::doctor::{examine, rank_and_size};
use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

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
        findings::complain_of(rank, &own);
    }
    if size > 1 {
        let world = Group::from_env()?;
        if rank == 0 {
            let others = (1..size).map(|other| hear(&world, other)).collect::<Result<Vec<_>>>()?;
            print(&findings::differences(&own, &others))?;
        } else {
            tell(&world, 0, &own)?;
        }
        links::survey(&world, args.pairs)?;
        world.shutdown()?;
    }
    Ok(if is_healthy { 0 } else { 1 })
}

fn print(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())
}

const REPORT_TAG: u64 = 0;

fn tell(world: &Group, to: usize, report: &impl Serialize) -> Result<()> {
    let bytes = serde_json::to_vec(report)?;
    world.send(&[u32::try_from(bytes.len())?], to, REPORT_TAG)?;
    Ok(world.send(&bytes, to, REPORT_TAG)?)
}

fn hear<T: DeserializeOwned>(world: &Group, from: usize) -> Result<T> {
    let mut len = [0u32];
    world.recv(&mut len, from, REPORT_TAG)?;
    let mut bytes = vec![0u8; len[0] as usize];
    world.recv(&mut bytes, from, REPORT_TAG)?;
    Ok(serde_json::from_slice(&bytes)?)
}
