//! What a job needs from its machine, and what it leaves there.

use std::{fs, ptr};

use allfold::{ErrorKind, Group};

use crate::harness::{Job, cases, eventually};
use crate::system::{descriptors, forbid, mount_tmpfs, shared_mappings, socket_rows, sockets};
use crate::traffic::{self, Mix};

/// More than any `/dev/shm` here could hold, in every kind of call.
fn exercise(world: &Group) {
    let shared = world.alloc::<u8>(16 << 20).unwrap();
    shared.try_borrow_mut().unwrap().fill(1);
    traffic::all_reduce(world, 0, 4 << 20).unwrap();
    Mix::new(world, 7).run(80).unwrap();
    world.shutdown().unwrap();
}

#[test]
fn dev_shm_may_be_tiny_or_read_only() {
    for flags in cases([0, libc::MS_RDONLY]) {
        let mut ranks = Job::of(2).privileged().start(|me| {
            let refusal =
                mount_tmpfs(c"/dev/shm", flags, c"size=4k").err().map(|cause| cause.to_string());
            me.tell(&refusal);
            if refusal.is_none() {
                assert!(fs::write("/dev/shm/probe", [1; 8192]).is_err());
                exercise(&me.join());
            }
        });
        if let Some(cause) = ranks.hear::<Option<String>>(0) {
            return println!("skipped: a mount namespace needs CAP_SYS_ADMIN: {cause}");
        }
        ranks.finish();
    }
}

/// For this thread and those that it starts.
fn forbid_other_processes_memory() {
    forbid(libc::SYS_process_vm_readv, libc::EPERM);
    forbid(libc::SYS_process_vm_writev, libc::EPERM);
    for call in [libc::process_vm_readv, libc::process_vm_writev] {
        // SAFETY: both lists are empty, so no memory is touched.
        let moved = unsafe { call(std::process::id() as i32, ptr::null(), 0, ptr::null(), 0, 0) };
        assert_eq!(moved, -1, "the filter does not bite");
    }
}

#[test]
fn reading_other_processes_memory_may_be_forbidden() {
    for confined in cases([0..3, 1..2]) {
        let ranks = Job::of(3).start(|me| {
            if confined.contains(&me.rank) {
                forbid_other_processes_memory();
            }
            exercise(&me.join());
        });
        ranks.finish();
        ranks.all().for_each(|rank| assert_eq!(ranks.stderr(rank), ""));
    }
}

/// As under older versions of gVisor.
#[test]
fn without_pidfds_a_group_forms_and_sees_a_death() {
    for confined in cases([0..2, 0..1]) {
        let mut ranks = Job::here(2).start(|me| {
            if confined.contains(&me.rank) {
                forbid(libc::SYS_pidfd_open, libc::ENOSYS);
            }
            let world = me.join();
            Mix::new(&world, 7).run(10).unwrap();
            me.pause();
            me.report(world.barrier());
            // Half of the ranks, without the lowest, are a quorum only if its death is proven.
            assert_eq!(world.shrink().unwrap().size(), 1);
        });
        ranks.meet();
        ranks.release([1]);
        ranks.kill(0);
        ranks.expect([1], ErrorKind::Dead, &[0], &["died"]);
        ranks.finish_only([1]);
    }
}

#[test]
fn killing_every_rank_leaves_no_file_segment_or_socket() {
    let home = format!("{}/allfold-test-{}", std::env::temp_dir().display(), std::process::id());
    let job = Job::of(3)
        .privileged()
        .env("HOME", &home)
        .env("TMPDIR", &home)
        .env("XDG_RUNTIME_DIR", &home);
    let mut ranks = job.env("XDG_STATE_HOME", &home).start(|me| {
        let inherited = descriptors(std::process::id());
        me.pause();
        std::env::set_current_dir(std::env::temp_dir()).unwrap();
        let world = me.join();
        let mut mix = Mix::new(&world, 8);
        mix.run(30).unwrap();
        me.tell(inherited);
        let _ = mix.run(usize::MAX);
        me.hold();
    });
    ranks.meet();
    fs::create_dir_all(&home).unwrap();
    ranks.release(0..3);

    // Nothing that a rank holds has a name in a file system, so the kernel frees it with the rank.
    let mut opened = Vec::new();
    for rank in ranks.all() {
        let (inherited, pid) = (ranks.hear::<Vec<String>>(rank), ranks.pid(rank));
        let mapped: Vec<_> = shared_mappings(pid).into_iter().map(|map| map.name).collect();
        assert!(!mapped.is_empty());
        for name in mapped.iter().chain(&descriptors(pid)).filter(|name| !inherited.contains(name))
        {
            assert!(!name.starts_with('/') || name.starts_with("/memfd:"), "it holds {name}");
        }
        opened.extend(sockets(pid));
    }
    let rows = socket_rows("unix", &opened);
    assert!(rows.iter().any(|row| row.contains(" @allfold")));
    assert!(rows.iter().all(|row| !row.contains(" /")), "a socket has a file: {rows:?}");

    // Or else the last to be killed could reach a verdict on the first, and write its record.
    ranks.all().for_each(|rank| ranks.stop(rank));
    ranks.all().for_each(|rank| ranks.kill(rank));
    ranks.all().for_each(|rank| assert_eq!(ranks.await_exit(rank), None));
    eventually("the sockets are gone", || socket_rows("unix", &opened).is_empty());
    fs::remove_dir(&home).expect("the ranks' directory is empty");
}

#[test]
fn a_job_opens_no_network_socket() {
    let job = Job::of(2).env("ALLFOLD_WARN_AFTER", "1ms");
    let mut ranks = job.start(|me| {
        if me.rank == 1 {
            me.hold();
        }
        let world = me.join();
        Mix::new(&world, 9).run(30).unwrap();
        me.pause();
    });
    let assert_closed = |pid| {
        let inodes = sockets(pid);
        assert!(inodes.len() > 2, "it has only its socket to the parent");
        for table in ["tcp", "tcp6", "udp", "udp6"] {
            assert_eq!(socket_rows(table, &inodes), [""; 0]);
        }
    };
    ranks.await_stderr(0, "is still forming");
    assert_closed(ranks.pid(0));
    ranks.release([1]);
    ranks.meet();
    ranks.all().for_each(|rank| assert_closed(ranks.pid(rank)));
}
