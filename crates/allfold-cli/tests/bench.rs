//! `allfold bench`. It checks its own results, so a run that succeeds was also right.

mod common;

use std::io;

use common::{allfold, expect};
use serde_json::{Value, json};

/// The rows of the shortest possible run with `words`.
#[track_caller]
fn rows(words: &str) -> Vec<Value> {
    let (stdout, stderr) = expect(0, &mut allfold(&format!("bench --json --duration 0 {words}")));
    assert_eq!(stderr, "", "no progress is shown off a terminal");
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn sizes(rows: &[Value]) -> Vec<u64> {
    rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect()
}

#[test]
fn the_default_is_an_in_place_f32_sum_on_two_ranks() {
    let rows = rows("--sizes 8,1K,1M");
    assert_eq!(sizes(&rows), [8, 1 << 10, 1 << 20]);
    let defaults = json!({
        "version": 1, "collective": "all-reduce", "op": "sum", "dtype": "f32",
        "ranks": 2, "memory": "private", "in_place": true,
    });
    for (key, value) in defaults.as_object().unwrap() {
        assert_eq!(&rows[0][key], value, "{key}");
    }
}

#[test]
fn every_collective_runs_in_every_way_with_its_sizes_and_bandwidths() {
    let (whole, in_thirds) = ([0, 8, 1 << 20], [0, 12, (1 << 20) - 4]);
    for (collective, expected_sizes, bus_factor) in [
        ("all-reduce", whole, 4.0 / 3.0),
        ("reduce", whole, 1.0),
        ("broadcast", whole, 1.0),
        ("send-recv", whole, 1.0),
        ("floor", whole, 1.0),
        ("reduce-scatter", in_thirds, 2.0 / 3.0),
        ("all-gather", in_thirds, 2.0 / 3.0),
        ("gather", in_thirds, 2.0 / 3.0),
        ("scatter", in_thirds, 2.0 / 3.0),
        ("all-to-all", in_thirds, 2.0 / 3.0),
    ] {
        for way in ["private", "private --out-of-place", "shared", "shared --out-of-place"] {
            let rows = rows(&format!("{collective} -n 3 --sizes 0,8,1M --memory {way}"));
            assert_eq!(sizes(&rows), expected_sizes, "{collective} {way}");
            let field = |key: &str| rows[2][key].as_f64().unwrap();
            let algbw = field("bytes") / (field("median_us") * 1e-6) / 1e9;
            assert!((field("algbw_gb_per_s") / algbw - 1.0).abs() < 1e-9);
            assert!((field("busbw_gb_per_s") / algbw - bus_factor).abs() < 1e-9, "{collective}");
        }
    }
}

#[test]
fn the_root_can_rotate() {
    for memory in ["private", "shared"] {
        for row in
            rows(&format!("broadcast,reduce -n 3 --sizes 1K --rotate-root --memory {memory}"))
        {
            assert_eq!(row["calls_per_batch"].as_u64().unwrap() % 3, 0);
        }
    }
}

#[test]
fn a_pause_counts_in_each_call() {
    for way in ["", "--queued"] {
        let row = &rows(&format!("--sizes 1M --pause 0.003 {way}"))[0];
        assert!(row["median_us"].as_f64().unwrap() >= 3000.0);
        assert!(row["peak_resident_bytes"].as_u64().unwrap() > 1 << 20);
    }
}

#[test]
fn a_barrier_has_one_row() {
    for memory in ["private", "shared"] {
        assert_eq!(sizes(&rows(&format!("barrier --memory {memory}"))), [0]);
    }
}

#[test]
fn every_type_runs_with_each_of_its_reductions() {
    for (dtypes, ops) in [
        ("f16 bf16 f32 f64", "sum avg product min max premul-sum"),
        ("i8 i16 i32 i64 u8 u16 u32 u64", "sum avg product min max and or xor"),
        ("bool", "sum product min max and or xor"),
        ("complex64 complex128", "sum avg product premul-sum"),
    ] {
        for dtype in dtypes.split(' ') {
            for op in ops.split(' ') {
                let rows = rows(&format!("-n 3 --sizes 20K --dtype {dtype} --op {op}"));
                assert_eq!(sizes(&rows), [20 << 10], "{dtype} {op}");
            }
        }
    }
}

#[test]
fn ranks_are_pinned_only_if_each_can_have_a_core() {
    assert_eq!(rows("-n 1 --sizes 8")[0]["pinned"], true);

    let cpu = rustix::thread::sched_getcpu();
    let mut one_cpu = rustix::thread::CpuSet::new();
    one_cpu.set(cpu);
    rustix::thread::sched_setaffinity(None, &one_cpu).unwrap();
    assert_eq!(rows("-n 2 --sizes 8")[0]["pinned"], false);
}

#[test]
fn it_joins_the_ranks_of_another_launcher() {
    let mut command = allfold("run -n 3");
    command.arg(env!("CARGO_BIN_EXE_allfold"));
    let (stdout, _) = expect(0, command.args(["bench", "--join", "--sizes=8", "--duration=0"]));
    assert!(stdout.starts_with("[0] all-reduce, sum, f32, in place, private memory, 3 ranks"));
}

#[test]
fn the_table_has_a_line_for_each_size() {
    let (stdout, _) = expect(0, &mut allfold("bench --sizes 8,1kib --duration 0"));
    let lines: Vec<_> = stdout.lines().map(str::trim).collect();
    assert_eq!(lines.len(), 4, "{stdout}");
    assert!(["latency", "algbw", "busbw"].iter().all(|column| lines[1].contains(column)));
    assert!(lines[2].starts_with("8 B") && lines[3].starts_with("1 KiB"), "{stdout}");
}

#[test]
fn each_of_several_collectives_has_its_own_table() {
    let (stdout, _) = expect(0, &mut allfold("bench gather,barrier --sizes 8,1K --duration 0"));
    let starts: Vec<_> = stdout.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(starts, ["gather,", "size", "8", "1", "barrier,", "size", "0"], "{stdout}");
}

#[test]
fn it_stops_quietly_when_its_reader_leaves() {
    let (_, writer) = io::pipe().unwrap();
    let (_, stderr) = expect(0, allfold("bench --sizes 8,8 --duration 0").stdout(writer));
    assert_eq!(stderr, "");
}

#[test]
fn bad_input_gets_one_clear_error() {
    for (words, status, message) in [
        ("allreduce", 2, "possible values: all-reduce"),
        ("-n 0", 2, "from 1 to 4096"),
        ("--sizes 1X", 2, "whole number of bytes"),
        ("--sizes 8,,16", 2, "whole number of bytes"),
        ("--sizes -8", 2, "whole number of bytes"),
        ("--sizes 99999999999999G", 2, "too large"),
        ("--sizes 9999999G", 1, "this machine has"),
        ("--dtype f8", 2, "possible values: f16"),
        ("--memory gpu", 2, "possible values: private"),
        ("--device cuda --memory shared", 1, "--memory does not go with --device cuda"),
        ("floor --device cuda", 1, "floor does not go with --device cuda"),
        ("gather --rotate-root", 1, "only with broadcast and reduce"),
        ("--fold 2", 1, "--fold needs --device cuda"),
        ("--device cuda --fold 0", 2, "not in 1..=64"),
        ("reduce --device cuda --fold 2", 2, "cannot be used with"),
        ("--duration -1", 2, "expected seconds"),
        ("--op xor", 1, "--op xor does not go with --dtype f32"),
        ("send-recv -n 1", 1, "at least 2 ranks"),
    ] {
        let (stdout, stderr) = expect(status, &mut allfold(&format!("bench {words}")));
        assert_eq!(stderr.matches(message).count(), 1, "{words}: {stderr}");
        assert_eq!(stdout, "");
    }
}
