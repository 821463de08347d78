//! The `train` example, under `allfold run`.

mod common;

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use common::{allfold, expect};
use serde_json::Value;

const TEXT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../LICENSE");

/// The example's path. It belongs to another package, so only Cargo can say that it is current.
static TRAIN: LazyLock<String> = LazyLock::new(|| {
    let mut build = Command::new(env!("CARGO"));
    // The packages of `make test`, so that the features are the same and nothing is built twice.
    build.args(["build", "--workspace", "--example=train", "--message-format=json"]);
    // Cargo sets these for a test, and build scripts that watch them would run again.
    let is_of_package =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars().filter(|(name, _)| is_of_package(name)) {
        build.env_remove(name);
    }
    build.args((!cfg!(debug_assertions)).then_some("--release"));
    let (messages, _) = expect(0, &mut build);
    messages
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .find_map(|message| message["executable"].as_str().map(String::from))
        .unwrap()
});

/// What the ranks print, with each rank's lines together and in order.
fn train(ranks: usize) -> Vec<String> {
    let (stdout, _) = expect(0, allfold(&format!("run -n {ranks}")).args([&TRAIN, TEXT, "40"]));
    let mut lines: Vec<_> = stdout.lines().map(String::from).collect();
    lines.sort_by_key(|line| line[.."[0]".len()].to_owned());
    lines
}

fn values_of<'a>(key: &str, lines: &'a [String]) -> Vec<&'a str> {
    lines.iter().filter_map(|line| Some(line.split_once(key)?.1)).collect()
}

fn losses(lines: &[String]) -> Vec<f32> {
    values_of("  loss ", lines).iter().map(|loss| loss.parse().unwrap()).collect()
}

#[test]
fn the_loss_falls_and_all_ranks_and_runs_agree() {
    let last_losses = [1, 2, 4].map(|ranks| {
        let lines = train(ranks);
        let losses = losses(&lines);
        let last = losses[losses.len() - 1];
        assert!(last < 0.7 * losses[0], "{lines:#?}");
        assert_eq!(values_of("] sample ", &lines).len(), 1);

        let checksums = values_of("] checksum ", &lines);
        assert_eq!(checksums, vec![checksums[0]; ranks]);
        assert_eq!(train(ranks), lines);
        last
    });
    // The batches are the same on any number of ranks, so only rounding differs.
    assert!(last_losses.iter().all(|loss| (loss - last_losses[0]).abs() < 0.01), "{last_losses:?}");
}

#[test]
fn bad_input_gets_clear_errors() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("short"), "12345678").unwrap();
    for (args, message) in [
        (&[][..], "usage: train FILE"),
        (&["missing"], "cannot read \"missing\": No such file"),
        (&["short"], "\"short\" is too short"),
        (&[TEXT, "0"], "STEPS must be"),
    ] {
        let (_, stderr) = expect(1, Command::new(&*TRAIN).args(args).current_dir(&folder));
        assert!(stderr.contains(message), "{args:?}: {stderr}");
    }
}
