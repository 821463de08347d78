//! What tells one job's ranks from another's when the user has not named the job. Each list of ids
//! is text such as `MASTER_PORT=29500 SLURM_JOB_ID=7`.

use super::detect::{Launcher, current, number, present, text};
use crate::error::Result;

/// Each of these is the same in all processes of an allocation, whatever has started them.
const SCHEDULER_IDS: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];

fn values(mut names: Vec<&str>) -> Result<Vec<(String, String)>> {
    names.sort_unstable();
    names.dedup();
    let mut ids = Vec::new();
    for name in names {
        ids.extend(text(name)?.map(|value| (name.to_owned(), value)));
    }
    Ok(ids)
}

fn list(names: Vec<&str>) -> Result<String> {
    let ids = values(names)?.into_iter().map(|(name, value)| format!("{name}={value}"));
    Ok(ids.collect::<Vec<_>>().join(" "))
}

/// Whether the launcher's own variables name the job. A scheduler's id is not enough, since one
/// allocation may run several jobs.
pub(super) fn is_identified(launcher: &Launcher) -> Result<bool> {
    Ok(!list([launcher.job, launcher.local_job].concat())?.is_empty())
}

/// The ids of `launcher`, and of every launcher and scheduler around it.
pub(super) fn ids_on_this_host(launcher: Option<&'static Launcher>) -> Result<String> {
    let launchers = present()?.into_iter().chain(launcher);
    let names = launchers.flat_map(|launcher| [launcher.job, launcher.local_job].concat());
    list(names.chain(SCHEDULER_IDS).chain(["SLURM_STEP_ID"]).collect())
}

/// The ids that all hosts of a job of `size` ranks have in common, and the variables `more`.
///
/// The ids of a launcher further out may differ between hosts: a batch script may start one
/// torchrun on each, in steps of their own. So they count only if `launcher` has no id of its own
/// making, and the outer one has started just as many processes.
///
/// The scheduler's ids count only if no such launcher has an id of its own, because a launcher that
/// reaches other hosts over ssh does not pass them on.
pub(super) fn ids_across_hosts(
    launcher: Option<&Launcher>,
    size: usize,
    more: &[&'static str],
) -> Result<String> {
    list([&names_across_hosts(launcher, size)?, more].concat())
}

/// The ids, by name, that ranks compare when they meet in a store that the program provides. `job`
/// is the builder's. The ids are those of the whole job, also for a group of some of its ranks.
pub(crate) fn ids_in_a_store(job: Option<&str>) -> Result<Vec<(String, String)>> {
    if let Some(job) = job.map(str::to_owned).or(text("ALLFOLD_JOB")?) {
        return Ok(vec![("ALLFOLD_JOB".to_owned(), job)]);
    }
    let launcher = current()?;
    let size = launcher.map_or(Ok(None), |launcher| number(launcher.size))?;
    let mut names = names_across_hosts(launcher, size.unwrap_or(0))?;
    // The ranks have reached one store, whatever this says.
    names.retain(|&name| name != "MASTER_PORT");
    values(names)
}

fn names_across_hosts(launcher: Option<&Launcher>, size: usize) -> Result<Vec<&'static str>> {
    let mut names = launcher.map_or(Vec::new(), |launcher| launcher.job.to_vec());
    if !launcher.map_or(Ok(false), has_own_id)? {
        let mut has_outer_id = false;
        for outer in present()? {
            if number(outer.size)? == Some(size) {
                names.extend(outer.job);
                has_outer_id |= has_own_id(outer)?;
            }
        }
        if !has_outer_id {
            names.extend(SCHEDULER_IDS);
        }
    }
    Ok(names)
}

fn has_own_id(launcher: &Launcher) -> Result<bool> {
    Ok(launcher.own_id.map_or(Ok(None), text)?.is_some())
}
