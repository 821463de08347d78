//! Machines on which the first choice of driver or of staging memory does not work.

use std::path::PathBuf;
use std::process::Command;

use allfold::cuda::Device;
use allfold::{Op, bf16, f16};

use crate::harness::{Job, cases, is_rank};
use crate::machine::lacks_double;
use crate::rank::{KIB, Rank};
use crate::routes::{HOSTS_WITH_PEERS, PEERS};

/// Only rank 1 has the fault, so the others have to learn of it.
fn assert_pinned_slots_serve(faults: &[(&str, &str)], cause: &str) {
    let routes = [(PEERS, 3, false), (PEERS, 3, true), (HOSTS_WITH_PEERS, 4, false)];
    let rows = faults.iter().flat_map(|fault| routes.map(|route| (fault, route)));
    for ((name, value), (route, size, sends_first)) in cases(rows) {
        // On two hosts, rank 1 shares one with rank 3.
        let job = route.job(size).env_of(1, name, value);
        let mut ranks = job.start(|me| {
            let rank = Rank::join(me);
            if sends_first {
                rank.pass_on(0, 100 * KIB).unwrap();
            }
            for salt in 1..3 {
                rank.all_reduce(salt, 100 * KIB).unwrap();
                rank.all_gather(salt, 40 * KIB).unwrap();
                rank.pass_on(salt, 100 * KIB).unwrap();
            }
            me.pause();
        });
        ranks.meet();
        ranks.await_stderr(1, "will stage through the host");
        assert!(ranks.stderr(1).contains(cause), "{}", ranks.stderr(1));
        ranks.release(0..size);
        ranks.finish();
    }
}

#[test]
fn pinned_slots_serve_where_peer_traffic_goes_nowhere() {
    if !lacks_double() {
        let faults = ["1", "2", "3"].map(|ways| ("DOUBLE_LOST_PEER_TRAFFIC", ways));
        assert_pinned_slots_serve(&faults, "did not arrive");
    }
}

#[test]
fn pinned_slots_serve_where_a_peer_s_staging_cannot_be_mapped() {
    if !lacks_double() {
        let faults = [("DOUBLE_FAIL", "cuMemImportFromShareableHandle:1")];
        assert_pinned_slots_serve(&faults, "cuMemImportFromShareableHandle");
    }
}

#[test]
fn a_host_s_sum_of_half_floats_does_not_overflow_on_its_gpus() {
    if lacks_double() {
        return;
    }
    // Ranks 0 and 2 share a host.
    HOSTS_WITH_PEERS.job(4).run(|me| {
        let rank = Rank::join(me);
        let value = f16::from_f32(if me.rank % 2 == 0 { 60000.0 } else { -60000.0 });
        let data = rank.device.upload(&vec![value; 50 * KIB + 1]).unwrap();
        rank.queue().all_reduce(&data, &data, Op::Sum).unwrap().wait().unwrap();
        assert_eq!(data.try_borrow().unwrap().iter().find(|sum| **sum != f16::ZERO), None);

        // The first host's sum fits f32, and rounds to 2^128.
        let [rest, wanted] = [3.0, 4.0].map(|it| bf16::from_f32(it * 2f32.powi(118)));
        let value = [bf16::MAX, bf16::MIN, rest, bf16::ZERO][me.rank];
        let data = rank.device.upload(&vec![value; 50 * KIB + 1]).unwrap();
        rank.queue().all_reduce(&data, &data, Op::Sum).unwrap().wait().unwrap();
        assert_eq!(data.try_borrow().unwrap().iter().find(|sum| **sum != wanted), None);
    });
}

/// A folder with a `libcuda.so` that, like the toolkit's, answers `CUDA_ERROR_STUB_LIBRARY`.
fn build_stub() -> PathBuf {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("cuda-stub");
    if !is_rank() {
        let functions = ["cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString"];
        let source = functions.map(|name| format!("int {name}(void) {{ return 34; }}\n"));
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("stub.c"), source.concat()).unwrap();
        let arguments = "-shared -fPIC -Wl,-soname,libcuda.so.1 stub.c -o libcuda.so".split(' ');
        assert!(
            Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success()
        );
    }
    folder
}

#[test]
fn the_toolkit_s_stub_is_not_taken_for_the_driver() {
    if lacks_double() {
        return;
    }
    let double = std::env::var("LD_LIBRARY_PATH").unwrap();
    let path = format!("{}:{double}", build_stub().display());
    Job::here(1).env("LD_LIBRARY_PATH", &path).run(|_| {
        let buffer = Device::new(0).unwrap().upload(&[7u8]).unwrap();
        assert_eq!(*buffer.try_borrow().unwrap(), [7]);
    });
}
