//! Sends findings and measurements from one rank to another, as JSON with its length in front.

use allfold::Group;
use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

const REPORT_TAG: u64 = 0;

pub fn send_json(world: &Group, to: usize, report: &impl Serialize) -> Result<()> {
    let bytes = serde_json::to_vec(report)?;
    world.send(&[u32::try_from(bytes.len())?], to, REPORT_TAG)?;
    Ok(world.send(&bytes, to, REPORT_TAG)?)
}

pub fn recv_json<T: DeserializeOwned>(world: &Group, from: usize) -> Result<T> {
    let mut len = [0u32];
    world.recv(&mut len, from, REPORT_TAG)?;
    let mut bytes = vec![0u8; len[0] as usize];
    world.recv(&mut bytes, from, REPORT_TAG)?;
    Ok(serde_json::from_slice(&bytes)?)
}
