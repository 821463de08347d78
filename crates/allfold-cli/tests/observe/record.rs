//! The files that a verdict leaves.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, UNIX_EPOCH};

use allfold::{Buffer, ErrorKind, Group, Op};
use serde_json::{Value, json};

use crate::job::{Job, eventually, hang, sleep_ms};

/// Fails, and exits with no drop, so that only the call can have written the record.
pub fn mismatch(world: Group) {
    let mut data = vec![0f32; 1 + world.rank()];
    assert_eq!(world.all_reduce(&mut data, Op::Sum).unwrap_err().kind(), ErrorKind::Mismatch);
    std::process::exit(0);
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[test]
fn a_verdict_leaves_a_bounded_private_record_with_the_failed_call() {
    let mut job = Job::start(2, &[], |world| {
        for tag in 0..1000 {
            world.all_reduce(&mut [1u64], Op::Max).unwrap();
            match world.rank() {
                0 => world.send(&[1u8; 3], 1, tag).unwrap(),
                _ => _ = world.recv(&mut [0u8; 3], 0, tag).unwrap(),
            }
        }
        mismatch(world);
    });
    for rank in 0..2 {
        assert_eq!(job.finish(rank), "");
        let record = job.record_of(rank);
        assert_eq!((&record["format"], &record["version"]), (&json!("allfold-record"), &json!(1)));
        assert_eq!(record["member"]["pid"], job.pid(rank));
        let group = &record["groups"][0];
        assert_eq!(group["verdict"]["kind"], "mismatch");
        assert_eq!(group["verdict"]["failed_call"], "all_reduce #1001 on group \"world\"");

        let (failed, earlier) = list(&group["collectives"]).split_last().unwrap();
        assert_eq!(failed["signature"], format!("all_reduce(sum, f32 x {})", 1 + rank));
        assert_eq!(failed["state"], "failed");
        assert!(earlier.iter().map(|call| call["number"].as_u64().unwrap()).eq(746..=1000));
        assert!(earlier.iter().all(|call| call["state"] == "done" && call["bytes"] == 8));

        let transfers = list(&group["transfers"]);
        let last = ["send(u8 x 3, to rank 1, tag 999)", "recv(u8 x 3, from rank 0, tag 999)"][rank];
        assert_eq!((transfers.len(), &transfers[255]["signature"]), (256, &json!(last)));
        assert_eq!(group["stages"], json!([]));

        let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(job.folder()), mode(job.file_of(rank).unwrap())), (0o700, 0o600));
    }
}

#[test]
fn a_death_is_on_record_with_the_wait_for_the_dead_and_the_other_groups() {
    let mut job = Job::start(2, &[], |world| {
        let pair = world.subgroup("pair", &[0, 1]).unwrap();
        pair.barrier().unwrap();
        if world.rank() == 1 {
            world.recv(&mut [0u8], 0, 0).unwrap();
            sleep_ms(100);
            std::process::exit(0);
        }
        let inbox = Buffer::from(vec![0u8; 5]);
        let work = world.queue().recv(&inbox, 1, 7).unwrap();
        world.send(&[0u8], 1, 0).unwrap();
        assert_eq!(work.wait().unwrap_err().kind(), ErrorKind::Dead);
        std::process::exit(0);
    });
    job.finish(0);
    let record = job.record_of(0);
    let (world, pair) = (&record["groups"][0], &record["groups"][1]);
    assert_eq!(
        (&world["verdict"]["kind"], &world["verdict"]["ranks"]),
        (&json!("dead"), &json!([1]))
    );
    let failed = list(&world["transfers"]).iter().find(|call| call["state"] == "failed").unwrap();
    assert_eq!(failed["signature"], "recv(u8 x 5, from rank 1, tag 7)");
    assert_eq!(failed["timing"]["waited_for"], 1);
    assert!(world["waits"][0]["transfers_ns"].as_u64().unwrap() > 0, "{world}");
    assert_eq!(pair["collectives"][0]["name"], "barrier");
}

#[test]
fn one_death_leaves_one_record_however_many_groups_it_fails() {
    let mut job = Job::start(2, &[], |world| {
        let groups: Vec<_> = (0..200).map(|_| world.subgroup("many", &[0, 1]).unwrap()).collect();
        world.barrier().unwrap();
        if world.rank() == 1 {
            std::process::exit(0);
        }
        for group in &groups {
            assert_eq!(group.barrier().unwrap_err().kind(), ErrorKind::Dead);
        }
    });
    assert_eq!(job.finish(0), "");
    assert_eq!(fs::read_dir(job.folder()).unwrap().count(), 1);
    let record = job.record_of(0);
    assert_eq!(list(&record["groups"]).len(), 201);
    assert_eq!(record["groups"][1]["verdict"]["failed_call"], "barrier #1 on group \"many\"");
}

#[test]
fn a_rank_that_was_well_in_between_is_a_new_cause() {
    let mut job = Job::start(2, &[], |world| {
        let groups = [(); 3].map(|()| world.subgroup("some", &[0, 1]).unwrap());
        let fail = |group: &Group| {
            if world.rank() == 1 {
                group.abort("on purpose");
            }
            assert_eq!(group.barrier().unwrap_err().kind(), ErrorKind::Aborted);
        };
        fail(&groups[0]);
        fail(&groups[1]);
        // Long enough to read the clock.
        groups[2].all_reduce(&mut vec![0u8; 1 << 16], Op::Sum).unwrap();
        world.barrier().unwrap();
        fail(&groups[2]);
    });
    (0..2).for_each(|rank| assert_eq!(job.finish(rank), ""));
    assert_eq!(fs::read_dir(job.folder()).unwrap().count(), 2 * 2);
}

#[test]
fn a_late_rank_writes_its_record_though_it_makes_no_call() {
    let job = Job::start(2, &[], |world| {
        world.barrier().unwrap();
        if world.rank() == 0 {
            world.set_timeout(Duration::from_millis(100));
            assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::Late);
        }
        hang();
    });
    eventually(|| job.file_of(1), Option::is_some);
    let group = &job.record_of(1)["groups"][0];
    assert_eq!((&group["verdict"]["ranks"], list(&group["collectives"]).len()), (&json!([1]), 1));
}

#[test]
fn the_folder_keeps_the_newest_records_and_all_other_files() {
    let old = |index: u64| format!("allfold-{index:016x}-rank9.json");
    let furnish = |job: &Job| {
        fs::create_dir_all(job.folder()).unwrap();
        for (name, age) in (0..1100).map(old).zip(1..).chain([("allfold-trace.json".into(), 0)]) {
            let file = fs::File::create(job.folder().join(name)).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::from_secs(age)).unwrap();
        }
    };
    // The ranks leave the group, which waits longer for the pruning than the failed call does.
    let mut job = Job::start_in(furnish, 2, &[], |world| {
        world.all_reduce(&mut vec![0f32; 1 + world.rank()], Op::Sum).unwrap_err();
    });
    (0..2).for_each(|rank| _ = job.finish(rank));
    assert!(job.file_of(0).is_some() && job.file_of(1).is_some());
    assert!((760..=775).contains(&fs::read_dir(job.folder()).unwrap().count()));
    let is_kept =
        [old(0), old(1099), "allfold-trace.json".into()].map(|it| job.folder().join(it).exists());
    assert_eq!(is_kept, [false, true, true]);
}

#[test]
fn a_record_that_cannot_be_written_is_a_warning() {
    let mut job = Job::start(2, &[("ALLFOLD_RECORDS", "/dev/null/records")], mismatch);
    let stderr = job.finish(0);
    assert!(
        stderr.contains("warning: could not write the flight record to \"/dev/null/"),
        "{stderr}"
    );
}

#[test]
fn records_can_be_switched_off() {
    let mut job = Job::start(2, &[("ALLFOLD_RECORDS", "off")], mismatch);
    (0..2).for_each(|rank| assert_eq!(job.finish(rank), ""));
    assert_eq!(fs::read_dir(&job.home).unwrap().count(), 0);
}

#[test]
fn a_job_that_ends_well_writes_nothing() {
    let mut job = Job::start(2, &[], |world| world.barrier().and(world.shutdown()).unwrap());
    (0..2).for_each(|rank| assert_eq!(job.finish(rank), ""));
    assert_eq!(fs::read_dir(&job.home).unwrap().count(), 0);
}
