//! What a launcher says about this process, through the environment.

use crate::error::{Error, Result};
use crate::plan::tuning::MAX_RANKS;
use crate::settings::variable;

struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// How many of the ranks are on this host.
    local_size: &'static str,
    /// Between them, these tell one job on a host from another.
    job: &'static [&'static str],
}

/// Innermost first, since torchrun may itself be started by mpirun.
const LAUNCHERS: [Launcher; 3] = [
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher { rank: "PMI_RANK", size: "PMI_SIZE", local_size: "MPI_LOCALNRANKS", job: &[] },
];

fn number(name: &str) -> Result<Option<usize>> {
    variable(name, |text| text.parse().map_err(|_| "expected a whole number"))
}

fn text(name: &str) -> Result<Option<String>> {
    variable(name, str::parse)
}

fn current() -> Result<Option<&'static Launcher>> {
    for launcher in &LAUNCHERS {
        if text(launcher.rank)?.or(text(launcher.size)?).is_some() {
            return Ok(Some(launcher));
        }
    }
    Ok(None)
}

/// This process's rank and the number of ranks; with no launcher, the only rank.
pub(super) fn rank_and_size() -> Result<(usize, usize)> {
    let Some(&Launcher { rank: rank_name, size: size_name, local_size, .. }) = current()? else {
        return Ok((0, 1));
    };
    let refuse = |message: String| Err(Error::invalid(message));
    match (number(rank_name)?, number(size_name)?, number(local_size)?) {
        (None, ..) => refuse(format!("{size_name} is set, but {rank_name} is not")),
        (_, None, _) => refuse(format!("{rank_name} is set, but {size_name} is not")),
        (Some(rank), Some(size), _) if rank >= size => {
            refuse(format!("{rank_name}={rank} must be less than {size_name}={size}"))
        }
        (_, Some(size), _) if size > MAX_RANKS => refuse(format!(
            "{size_name}={size} is too large: a group has at most {MAX_RANKS} ranks"
        )),
        (_, Some(size), Some(local)) if local < size => refuse(format!(
            "{local_size}={local} is less than {size_name}={size}, but allfold runs on one host only"
        )),
        (Some(rank), Some(size), _) => Ok((rank, size)),
    }
}

/// The name under which the ranks of this job find each other.
pub(super) fn job() -> Result<String> {
    if let Some(job) = text("ALLFOLD_JOB")? {
        return Ok(job);
    }
    let names = current()?.unwrap_or(&LAUNCHERS[0]).job;
    let parts = names.iter().filter_map(|name| text(name).transpose());
    match parts.collect::<Result<Vec<_>>>()?.join(":") {
        job if job.is_empty() => Err(Error::invalid(
            "nothing tells this job's ranks from another's: set ALLFOLD_JOB to the same name for \
             all of them, or start them with `allfold run`",
        )),
        job => Ok(job),
    }
}
