//! Reads what a launcher (torchrun, mpirun, srun) says about this process in the environment.
//! `docs/launchers.md` has the table of variables.

mod ancestors;
mod detect;
mod job_ids;
mod rendezvous;

pub(crate) use detect::{rank_and_size, sources};
pub(crate) use job_ids::ids_in_a_store;
pub(crate) use rendezvous::find_rendezvous;
