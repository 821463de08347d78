//! `allfold bench` and `allfold doctor` on the test double of the CUDA driver.

mod common;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use common::{allfold, expect};
use serde_json::{Value, json};

/// The command with `words`, on a machine that has `gpus` GPUs.
fn on_double(gpus: usize, words: &str) -> Command {
    static BUILD: Once = Once::new();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    BUILD.call_once(|| _ = expect(0, Command::new("make").arg("cuda-double").current_dir(&root)));
    let mut command = allfold(words);
    command.env("LD_LIBRARY_PATH", root.join("target/cuda-double"));
    command.env("DOUBLE_DEVICES", gpus.to_string());
    command
}

fn bench(gpus: usize, words: &str) -> Command {
    on_double(gpus, &format!("bench --device cuda --duration 0 {words}"))
}

#[track_caller]
fn rows(command: &mut Command) -> Vec<Value> {
    let (stdout, _) = expect(0, command.arg("--json"));
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_collective_runs_beside_a_copy() {
    let collectives = "all-reduce,reduce,reduce-scatter,all-gather,broadcast,gather,scatter,\
                       all-to-all,barrier,send-recv";
    for (gpus, words) in [(1, "-n 2"), (2, "-n 3 --out-of-place --dtype bf16 --op avg")] {
        let rows = rows(&mut bench(gpus, &format!("{collectives} --sizes 48K --no-torch {words}")));
        let names: Vec<_> = rows.iter().map(|row| row["collective"].as_str().unwrap()).collect();
        assert_eq!(names.join(","), collectives);
        for row in rows {
            assert_eq!((&row["memory"], &row["gpus"]), (&json!("cuda"), &json!(gpus)));
            assert_eq!(row["copy_us"].is_f64(), row["collective"] != "barrier", "{row}");
        }
    }
}

#[test]
fn the_fold_counts_the_bytes_read_and_written() {
    let rows = rows(&mut bench(1, "--fold 2,8 --sizes 64K"));
    assert_eq!(rows.len(), 2);
    for (row, buffers) in rows.iter().zip([3.0, 9.0]) {
        let field = |key: &str| row[key].as_f64().unwrap();
        let gb_per_s = buffers * 65536.0 / (field("median_us") * 1e-6) / 1e9;
        assert!((field("gb_per_s") / gb_per_s - 1.0).abs() < 1e-9, "{row}");
        assert!((field("share_of_copy") * field("copy_gb_per_s") / gb_per_s - 1.0).abs() < 1e-9);
    }
}

#[test]
fn a_rival_keeps_its_figures_up_to_a_crash() {
    let folder = tempfile::tempdir().unwrap();
    let python = folder.path().join("python");
    let script = r#"#!/bin/sh
        case $5 in *'"backend":"nccl"'*) us=2.5 ;; *) us=70.5 ;; esac
        printf 'Connected.\n{"median_us": %s}\n{"missing": "too large"}\n' $us
        printf 'Traceback\nRuntimeError: broken\n' >&2
        exit 1"#;
    fs::write(&python, script).unwrap();
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();

    let rows = rows(bench(2, "--sizes 8,16,32 --python").arg(&python));
    let crash = format!("with --python {}: RuntimeError: broken", python.display());
    for (rival, us) in [("gloo", 70.5), ("nccl", 2.5)] {
        let column: Value = rows.iter().map(|row| row[rival].clone()).collect();
        let expected = json!([{"median_us": us}, {"missing": "too large"}, {"missing": crash}]);
        assert_eq!(column, expected);
    }
}

#[test]
fn the_table_says_why_a_column_is_empty() {
    let (stdout, _) = expect(0, &mut bench(1, "--sizes 8,16 --python /no/python"));
    let lines: Vec<_> = stdout.lines().collect();
    assert_eq!(lines.len(), 6, "{stdout}");
    assert!(["copy", "Gloo", "NCCL"].iter().all(|column| lines[1].contains(column)), "{stdout}");
    assert!(lines[4].contains("Gloo") && lines[4].contains("cannot start \"/no/python\""));
    assert_eq!(lines[5], "No figure for NCCL: it needs a GPU for each rank");
}

#[test]
fn doctor_names_each_gpu() {
    let (report, _) = expect(0, &mut on_double(2, "doctor"));
    assert!(report.contains("cuda:0 is ") && report.contains("cuda:1 is "), "{report}");
}

#[test]
fn without_a_gpu_bench_fails_once_and_doctor_says_why() {
    // The machine's own driver, if it has one, is shown no device.
    let hidden = ("CUDA_VISIBLE_DEVICES", "");
    let (report, _) = expect(0, allfold("doctor").envs([hidden]));
    let line = report.lines().find(|line| line.starts_with("CUDA")).unwrap();
    let (_, why) = line.split_once("none: ").unwrap();
    for words in ["bench --device cuda", "bench --device cuda --fold 2"] {
        let (stdout, stderr) = expect(1, allfold(words).envs([hidden]));
        assert_eq!(stdout + &stderr, format!("allfold: --device cuda needs a GPU: {why}\n"));
    }
}
