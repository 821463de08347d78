//! What a launcher says about this process, through the environment. `docs/launchers.md` has the
//! table.

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::net::NetSettings;
use crate::plan::tuning::MAX_RANKS;
use crate::settings::variable;
use crate::store::{Address, Meeting, Remote};

#[derive(PartialEq)]
struct Launcher {
    rank: &'static str,
    size: &'static str,
    spread: Spread,
    /// Between them, these tell one job from another, and are the same on all of its hosts.
    job: &'static [&'static str],
    /// These tell more jobs apart on one host, but may differ between hosts.
    local_job: &'static [&'static str],
}

/// The variable that tells whether all ranks are on one host.
#[derive(PartialEq)]
enum Spread {
    RanksHere(&'static str),
    Hosts(&'static str),
}

const TORCHRUN: Launcher = Launcher {
    rank: "RANK",
    size: "WORLD_SIZE",
    spread: Spread::RanksHere("LOCAL_WORLD_SIZE"),
    job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
    local_job: &["MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"],
};

const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    spread: Spread::RanksHere("OMPI_COMM_WORLD_LOCAL_SIZE"),
    job: &["PMIX_NAMESPACE"],
    local_job: &[],
};

const MPICH: Launcher = Launcher {
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    spread: Spread::RanksHere("MPI_LOCALNRANKS"),
    job: &[],
    local_job: &[],
};

const SLURM: Launcher = Launcher {
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    spread: Spread::Hosts("SLURM_STEP_NUM_NODES"),
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    local_job: &[],
};

fn number(name: &str) -> Result<Option<usize>> {
    variable(name, |text| text.parse().map_err(|_| "expected a whole number"))
}

fn text(name: &str) -> Result<Option<String>> {
    variable(name, str::parse)
}

/// The innermost launcher, since srun may start mpirun, and either may start torchrun.
fn current() -> Result<Option<&'static Launcher>> {
    // A batch script has `SLURM_PROCID` too, but is no step, and runs once.
    let is_step = text(SLURM.size)?.is_some();
    for launcher in [&TORCHRUN, &OPEN_MPI, &MPICH] {
        if text(launcher.rank)?.or(text(launcher.size)?).is_some() {
            // `srun --mpi=pmi2` sets MPICH's rank and size, and says the rest in its own words.
            let is_srun = is_step && *launcher == MPICH && text("MPI_LOCALNRANKS")?.is_none();
            return Ok(Some(if is_srun { &SLURM } else { launcher }));
        }
    }
    Ok(is_step.then_some(&SLURM))
}

/// This process's rank and the number of ranks; with no launcher, the only rank.
pub(super) fn rank_and_size() -> Result<(usize, usize)> {
    let Some(&Launcher { rank: rank_name, size: size_name, .. }) = current()? else {
        return Ok((0, 1));
    };
    let refuse = |message: String| Err(Error::invalid(message));
    match (number(rank_name)?, number(size_name)?) {
        (None, _) => refuse(format!("{size_name} is set, but {rank_name} is not")),
        (_, None) => refuse(format!("{rank_name} is set, but {size_name} is not")),
        (Some(rank), Some(size)) if rank >= size => {
            refuse(format!("{rank_name}={rank} must be less than {size_name}={size}"))
        }
        (_, Some(size)) if size > MAX_RANKS => refuse(format!(
            "{size_name}={size} is too large: a group has at most {MAX_RANKS} ranks"
        )),
        (Some(rank), Some(size)) => Ok((rank, size)),
    }
}

#[derive(PartialEq)]
enum Hosts {
    One,
    /// With the words that say so.
    Several(String),
    Unknown,
}

impl Launcher {
    fn hosts(&self, size: usize) -> Result<Hosts> {
        let (Spread::RanksHere(name) | Spread::Hosts(name)) = self.spread;
        Ok(match (&self.spread, number(name)?) {
            (_, None) => Hosts::Unknown,
            (Spread::RanksHere(_), Some(here)) if here >= size => Hosts::One,
            (Spread::Hosts(_), Some(..=1)) => Hosts::One,
            (_, Some(value)) => {
                Hosts::Several(format!("the {size} ranks are on several hosts ({name}={value})"))
            }
        })
    }
}

fn joined(names: &[&str]) -> Result<String> {
    let parts = names.iter().filter_map(|name| text(name).transpose());
    Ok(parts.collect::<Result<Vec<_>>>()?.join(":"))
}

/// Where the ranks of a group of `size` meet. `job` and `address` are the builder's.
pub(super) fn meeting(job: Option<&str>, address: Option<&str>, size: usize) -> Result<Meeting> {
    let job = job.map_or_else(|| text("ALLFOLD_JOB"), |job| Ok(Some(job.to_owned())))?;
    let address = match address {
        Some(text) => Some(text.parse().map_err(|cause| {
            Error::invalid(format_args!("the store's address {text:?} is not valid: {cause}"))
        })?),
        None => variable("ALLFOLD_STORE", str::parse::<Address>)?,
    };
    let launcher = current()?.unwrap_or(&TORCHRUN);
    let hosts = match number(launcher.size) {
        Ok(Some(launched)) if launched == size => launcher.hosts(size)?,
        // The launcher describes some other group. One that has its own name is local.
        _ if job.is_some() && address.is_none() => Hosts::One,
        _ => Hosts::Unknown,
    };
    let settings = NetSettings::from_env()?;
    if let Some(address) = address {
        let name = job.clone().unwrap_or_else(|| address.to_string());
        let remote = match address.loopback() {
            only if settings.has_secret() => {
                open(address, only, &job.unwrap_or_default(), settings)
            }
            None if hosts != Hosts::One => {
                return Err(needs_secret(&format!(
                    "the store at {address} is open to other hosts"
                )));
            }
            _ => Remote::Nothing,
        };
        return Ok(Meeting { job: name, remote });
    }
    let shared_name = job.clone().map_or_else(|| joined(launcher.job), Ok)?;
    let remote = launchers_remote(launcher, hosts, &shared_name, settings)?;
    let name = job.map_or_else(|| joined(&[launcher.job, launcher.local_job].concat()), Ok)?;
    match &remote {
        _ if !name.is_empty() => Ok(Meeting { job: name, remote }),
        Remote::Open { address, .. } => Ok(Meeting { job: address.to_string(), remote }),
        _ => Err(Error::invalid(
            "nothing tells this job's ranks from another's: set ALLFOLD_JOB to the same name for \
             all of them, or ALLFOLD_STORE to rank 0's host:port, or start them with `allfold run`",
        )),
    }
}

fn open(
    address: Address,
    only: Option<std::net::IpAddr>,
    job: &str,
    settings: NetSettings,
) -> Remote {
    Remote::Open { address, only, id: xxh3_64(job.as_bytes()), settings: Box::new(settings) }
}

fn needs_secret(why: &str) -> Error {
    Error::invalid(format_args!(
        "{why}, so ALLFOLD_SECRET must be set, to the same random text for all ranks"
    ))
}

/// What there is for ranks on other hosts, when the user has named no address.
fn launchers_remote(
    launcher: &Launcher,
    hosts: Hosts,
    job: &str,
    settings: NetSettings,
) -> Result<Remote> {
    if hosts == Hosts::One {
        return Ok(Remote::Nothing);
    }
    let Some(host) = first_host(launcher)? else {
        let Hosts::Several(why) = hosts else { return Ok(Remote::Nothing) };
        return Err(Error::invalid(format_args!(
            "{why}, but nothing says where rank 0 is: set ALLFOLD_STORE to its host:port"
        )));
    };
    let master_port = variable("MASTER_PORT", str::parse::<u16>)?;
    // The master's own port belongs to torch. The others lie below those that Linux hands out.
    let beside_master = master_port.map(|port| if port < u16::MAX { port + 1 } else { port - 1 });
    let by_name = 20_000 + (xxh3_64(job.as_bytes()) % 9_000) as u16;
    let address =
        Address { host, port: settings.spare_port().or(beside_master).unwrap_or(by_name) };
    // With several hosts, loopback is what rank 0's host may call itself; or they are one machine.
    match (hosts, address.loopback()) {
        (Hosts::Unknown, Some(_)) => Ok(Remote::Nothing),
        _ if settings.has_secret() => Ok(open(address, None, job, settings)),
        (Hosts::Several(why), None) => Err(needs_secret(&why)),
        _ => Ok(Remote::Locked(address)),
    }
}

/// The host of rank 0. No variable of mpirun names it.
fn first_host(launcher: &Launcher) -> Result<Option<String>> {
    match text("MASTER_ADDR")? {
        Some(host) => Ok(Some(host.trim_matches(['[', ']']).to_owned())),
        None if *launcher == SLURM => variable("SLURM_STEP_NODELIST", first_node),
        None => Ok(None),
    }
}

/// `rack1-node07` from `rack[1-2]-node[07-12,15],login`.
fn first_node(list: &str) -> Result<String, &'static str> {
    const EXPECTED: &str = "expected a list of nodes, such as node[01-04,07],gpu1";
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name += plain;
        let Some(tail) = tail.strip_prefix('[') else { break };
        let (ranges, after) = tail.split_once(']').ok_or(EXPECTED)?;
        let first = ranges.split([',', '-']).next().unwrap_or_default();
        if first.is_empty() || !first.bytes().all(|digit| digit.is_ascii_alphanumeric()) {
            return Err(EXPECTED);
        }
        name += first;
        rest = after;
    }
    if name.is_empty() || name.contains(']') { Err(EXPECTED) } else { Ok(name) }
}

#[cfg(test)]
mod tests {
    use super::first_node;

    #[test]
    fn the_first_node_of_a_slurm_list() {
        for (list, first) in [
            ("gpu7", "gpu7"),
            ("b,a", "b"),
            ("node[007-012,15],login", "node007"),
            ("node[3,1]", "node3"),
            ("head,node[1-2]", "head"),
            ("rack[1-2]-node[07-12].ib,x[1-2]", "rack1-node07.ib"),
        ] {
            assert_eq!(first_node(list).as_deref(), Ok(first));
        }
        for list in ["node[1-2", "node[]", ",a", "node]", "node[-1]", "a[[1]]"] {
            assert!(first_node(list).is_err(), "{list}");
        }
    }
}
