//! Reads records from files and folders.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use allfold::observe::{Record, records_in};
use anyhow::{Context, Result, ensure};

use crate::console;

/// Bounds the read if the path is a device such as `/dev/zero`. No record is nearly this long.
const MOST_BYTES: u64 = 1 << 30;

/// One record, or those of the latest job in a folder.
pub fn read(path: &Path) -> Result<Vec<Record>> {
    if !path.is_dir() {
        return Ok(vec![read_file(path)?]);
    }
    let paths = records_in(path).with_context(|| format!("cannot read {path:?}"))?;
    let readable = paths.iter().filter_map(|path| {
        read_file(path).inspect_err(|error| console::log(format_args!("skipped: {error:#}"))).ok()
    });
    let records = latest_job(readable.collect());
    ensure!(!records.is_empty(), "{path:?} holds no record that can be read");
    Ok(records)
}

fn read_file(path: &Path) -> Result<Record> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MOST_BYTES).read_to_end(&mut bytes)?;
        anyhow::Ok(Record::from_json(&bytes)?)
    };
    read().with_context(|| format!("cannot read {path:?}"))
}

/// The first record, and all that are linked to it by the members of their groups.
fn latest_job(mut others: Vec<Record>) -> Vec<Record> {
    let mut ids: HashSet<_> = others.first().map(|it| it.member.id.clone()).into_iter().collect();
    let mut job = Vec::new();
    loop {
        let is_linked = |record: &mut Record| ids_in(record).any(|id| ids.contains(id));
        let linked: Vec<_> = others.extract_if(.., is_linked).collect();
        if linked.is_empty() {
            return job;
        }
        ids.extend(linked.iter().flat_map(ids_in).cloned());
        job.extend(linked);
    }
}

fn ids_in(record: &Record) -> impl Iterator<Item = &String> {
    let members = record.groups.iter().flat_map(|group| &group.members);
    members.chain([&record.member]).map(|member| &member.id)
}
