//! Finds out from the environment which launcher started this process, and the rank that it gave.

use allfold_proto::shm::tuning::MAX_RANKS;

use super::ancestors;
use crate::error::{Error, Result};
use crate::settings::variable;

/// The names of one launcher's environment variables.
#[derive(PartialEq)]
pub(super) struct Launcher {
    pub rank: &'static str,
    pub size: &'static str,
    pub hosts_variable: HostsVariable,
    /// Together these tell one job from another. They are the same on all of a job's hosts.
    pub job: &'static [&'static str],
    /// These tell more jobs apart on one host, but may differ between hosts.
    pub local_job: &'static [&'static str],
    /// Where this is set, `job` has an id that the launcher made, and not only the user's settings.
    pub own_id: Option<&'static str>,
}

/// The variable that tells whether all ranks are on one host.
#[derive(PartialEq)]
pub(super) enum HostsVariable {
    RanksHere(&'static str),
    Hosts(&'static str),
}

pub(super) const TORCHRUN: Launcher = Launcher {
    rank: "RANK",
    size: "WORLD_SIZE",
    hosts_variable: HostsVariable::RanksHere("LOCAL_WORLD_SIZE"),
    job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
    local_job: &["MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"],
    own_id: Some("TORCHELASTIC_RUN_ID"),
};

const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    hosts_variable: HostsVariable::RanksHere("OMPI_COMM_WORLD_LOCAL_SIZE"),
    job: &["PMIX_NAMESPACE"],
    local_job: &[],
    own_id: Some("PMIX_NAMESPACE"),
};

pub(super) const MPICH: Launcher = Launcher {
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    hosts_variable: HostsVariable::RanksHere("MPI_LOCALNRANKS"),
    job: &[],
    local_job: &[],
    own_id: None,
};

/// `mpiexec -pmi-port`, which leaves it to the user to set the size.
const MPICH_WITH_PORT: Launcher = Launcher { rank: "PMI_ID", local_job: &["PMI_PORT"], ..MPICH };

pub(super) const SLURM: Launcher = Launcher {
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    hosts_variable: HostsVariable::Hosts("SLURM_STEP_NUM_NODES"),
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    local_job: &[],
    own_id: Some("SLURM_STEP_ID"),
};

pub(super) fn number(name: &str) -> Result<Option<usize>> {
    variable(name, |text| text.parse().map_err(|_| "expected a whole number"))
}

pub(super) fn text(name: &str) -> Result<Option<String>> {
    variable(name, str::parse)
}

/// The launchers whose variables are set, in the order in which they usually nest, innermost first:
/// srun may start mpirun, and either may start torchrun.
pub(super) fn present() -> Result<Vec<&'static Launcher>> {
    let is_set = |name| text(name).map(|value| value.is_some());
    let mut launchers = Vec::new();
    for launcher in [&TORCHRUN, &OPEN_MPI] {
        if is_set(launcher.rank)? || is_set(launcher.size)? {
            launchers.push(launcher);
        }
    }
    // A batch script has `SLURM_PROCID` too, but is no step, and runs once.
    let is_step = is_set(SLURM.size)?;
    // `srun --mpi=pmi2` sets MPICH's rank and size, but Slurm's variables for the rest.
    if !is_step || is_set("MPI_LOCALNRANKS")? {
        if is_set(MPICH_WITH_PORT.rank)? && !is_set(MPICH.rank)? {
            launchers.push(&MPICH_WITH_PORT);
        } else if is_set(MPICH.rank)? || is_set(MPICH.size)? {
            launchers.push(&MPICH);
        }
    }
    launchers.extend(is_step.then_some(&SLURM));
    Ok(launchers)
}

/// The launcher that gives this process its rank.
pub(super) fn current() -> Result<Option<&'static Launcher>> {
    Ok(present()?.first().copied())
}

/// Refuses to make a group of one where another launcher may have meant this process to be one of
/// several. Each of them would run alone, with no sign of trouble.
fn check_is_alone() -> Result<()> {
    // torchrun and `allfold run` set this one too. It may still come from further out.
    let marker = "LOCAL_WORLD_SIZE";
    let check_unless_marked = || text(marker)?.map_or_else(check_no_unknown_launcher, |_| Ok(()));
    let outer = match present()?[..] {
        [] => return check_no_unknown_launcher(),
        [only] if *only == SLURM => return check_no_unknown_launcher(),
        [only] if *only == TORCHRUN => return check_unless_marked(),
        [inner, outer, ..] if *inner == TORCHRUN => outer,
        _ => return Ok(()),
    };
    let evidence = match (number(outer.size)?, text(outer.rank)?) {
        (Some(size @ 2..), _) => format!("{}={size} says that there are {size}", outer.size),
        (None, Some(rank)) => format!("{}={rank} says that it is one of a job", outer.rank),
        _ => return check_unless_marked(),
    };
    if text(marker)?.is_some() && !ancestors::any_has_only(marker, outer.rank) {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "WORLD_SIZE=1 says that this process is the only rank, but {evidence}; unset RANK and \
         WORLD_SIZE to form one group, or set {marker}=1 in each process for groups of one"
    )))
}

fn check_no_unknown_launcher() -> Result<()> {
    for name in ["PMIX_RANK", "MV2_COMM_WORLD_RANK"] {
        // An MPI library that is started without a launcher may make its process rank 0.
        if let Some(rank @ 1..) = number(name)? {
            return Err(Error::invalid(format_args!(
                "{name}={rank} comes from a launcher that allfold cannot read; set RANK and \
                 WORLD_SIZE in each process, and for groups of one LOCAL_WORLD_SIZE=1 too"
            )));
        }
    }
    Ok(())
}

/// This process's rank and the number of ranks; with no launcher, the only rank.
pub(crate) fn rank_and_size() -> Result<(usize, usize)> {
    let Some(launcher) = current()? else {
        return check_is_alone().map(|()| (0, 1));
    };
    let (rank_name, size_name) = (launcher.rank, launcher.size);
    let refuse = |message: String| Err(Error::invalid(message));
    match (number(rank_name)?, number(size_name)?) {
        (None, _) => refuse(format!("{size_name} is set, but {rank_name} is not")),
        (_, None) if *launcher == MPICH_WITH_PORT => refuse(format!(
            "{rank_name} is set, but {size_name} is not: start mpiexec without -pmi-port, or add \
             `-genv {size_name} N` for N ranks"
        )),
        (_, None) => refuse(format!("{rank_name} is set, but {size_name} is not")),
        (Some(rank), Some(size)) if rank >= size => {
            refuse(format!("{rank_name}={rank} must be less than {size_name}={size}"))
        }
        (_, Some(size)) if size > MAX_RANKS => refuse(format!(
            "{size_name}={size} is too large: a group has at most {MAX_RANKS} ranks"
        )),
        (_, Some(1)) => check_is_alone().map(|()| (0, 1)),
        (Some(rank), Some(size)) => Ok((rank, size)),
    }
}

/// The variables that give the rank and the size, if a launcher has started this process.
pub(crate) fn sources() -> Result<Option<[&'static str; 2]>> {
    Ok(current()?.map(|launcher| [launcher.rank, launcher.size]))
}
