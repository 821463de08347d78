//! What the public API could show only by waiting out a default of 30 s.

use std::thread::{scope, sleep};
use std::time::Duration;

use super::Group;
use crate::control::Endpoint;
use crate::error::ErrorKind;
use crate::settings::Settings;

#[test]
fn shutdown_learns_of_a_wrong_send_however_long_a_late_peer_has_taken() {
    const LIMIT: Duration = Duration::from_secs(1);
    let join = |rank| {
        let settings = Settings { sync_timeout: LIMIT, ..Settings::from_env().unwrap() };
        let (endpoint, job) = (Endpoint::with_settings(settings).unwrap(), std::process::id());
        let builder = Group::builder().rank(rank).size(2).job(&format!("late-peer-{job}"));
        builder.endpoint(&endpoint).build().unwrap()
    };
    scope(|scope| {
        scope.spawn(|| {
            let group = join(1);
            sleep(LIMIT + LIMIT / 10);
            group.barrier().unwrap();
            sleep(LIMIT / 10);
            group.recv(&mut [0f32], 0, 0).unwrap_err();
        });
        let group = join(0);
        group.send(&[0u32], 1, 0).unwrap();
        group.queue().barrier().unwrap();
        assert_eq!(group.shutdown().unwrap_err().kind(), ErrorKind::Mismatch);
    });
}
