//! Reaching one listener by whichever of its addresses works.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::net::SocketAddr;
use std::time::Duration;

use allfold_proto::membership::Contact;
use rustix::event::PollFd;

use super::greeting::{Credentials, MAX_NOTE_BYTES, Refusal, Secret};
use super::handshake::{Handshake, Setback, Stage, random};
use super::keys::KeyPair;
use super::tls::Configs;
use super::{AuthStream, DialFailure};

const DIAL_TIME: Duration = Duration::from_secs(30);
/// The start that each address has over the next.
const HEAD_START: Duration = Duration::from_millis(150);

/// Times are on the gate's clock.
pub(super) struct Dial {
    listener: [u8; 8],
    credentials: Credentials,
    note: Vec<u8>,
    attempts: Vec<Attempt>,
    deadline: Duration,
}

struct Attempt {
    address: SocketAddr,
    state: State,
    /// How often it was turned away, and why it last failed.
    rebuffs: u32,
    setback: Option<Setback>,
}

enum State {
    Due(Duration),
    Running(Box<Handshake>),
    Failed,
}

impl Dial {
    pub fn new(
        to: &Contact,
        job_secret: Option<&Secret>,
        keys: &KeyPair,
        note: Vec<u8>,
        now: Duration,
    ) -> Result<Self, String> {
        let uneven = |who| format!("ALLFOLD_SECRET is set {who}; set it on all ranks or on none");
        let secret = match (job_secret, to.key) {
            (Some(secret), None) => secret.clone(),
            (None, Some(key)) => Secret::new(&key.0),
            // Or whoever can write to the store could pose as a rank without knowing the secret.
            (Some(_), Some(_)) => return Err(uneven(format!("here, but not at {to}"))),
            (None, None) => return Err(uneven(format!("at {to}, but not here"))),
        };
        if note.len() > MAX_NOTE_BYTES {
            return Err(format!("a note has at most {MAX_NOTE_BYTES} bytes, not {}", note.len()));
        }
        let attempt = |(address, place)| {
            let state = State::Due(now + HEAD_START * place);
            Attempt { address, state, rebuffs: 0, setback: None }
        };
        let attempts: Vec<_> = to.addresses().zip(0..).map(attempt).collect();
        if attempts.is_empty() {
            return Err("it has no address".to_owned());
        }
        let credentials = Credentials { secret, keys: keys.clone(), expected_key: to.key };
        Ok(Self { listener: to.id, credentials, note, attempts, deadline: now + DIAL_TIME })
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.attempts.iter().filter_map(Attempt::handshake).map(Handshake::poll_fd)
    }

    /// Returns the connection once there is one, or why there will be none.
    pub fn advance(
        &mut self,
        tls: Option<&Configs>,
        now: Duration,
    ) -> Result<Option<AuthStream>, String> {
        for index in 0..self.attempts.len() {
            if self.chosen().is_some_and(|chosen| chosen != index) {
                continue;
            }
            let is_next = self.attempts[..index].iter().all(Attempt::has_failed);
            let attempt = &mut self.attempts[index];
            let mut handshake = match std::mem::replace(&mut attempt.state, State::Failed) {
                State::Running(handshake) => handshake,
                State::Due(time) if time <= now || (is_next && attempt.rebuffs == 0) => {
                    let own = self.credentials.clone();
                    match Handshake::calling(attempt.address, self.listener, own, tls.is_some()) {
                        Ok(handshake) => Box::new(handshake),
                        Err(cause) => {
                            attempt.fail(cause.into(), now);
                            continue;
                        }
                    }
                }
                state => {
                    attempt.state = state;
                    continue;
                }
            };
            match handshake.call(tls, &self.note) {
                Ok(true) => return Ok(Some(handshake.finish().0)),
                Ok(false) => attempt.state = State::Running(handshake),
                // The listener may have accepted the proof, and must not get a second.
                Err(setback) if handshake.stage() >= Stage::Proving => {
                    return Err(format!("{}: {setback}", attempt.address));
                }
                Err(setback) => attempt.fail(setback, now),
            }
        }
        if let Some(chosen) = self.chosen() {
            for (index, attempt) in self.attempts.iter_mut().enumerate() {
                if index != chosen && attempt.handshake().is_some() {
                    attempt.state = State::Due(now);
                }
            }
        }
        if now >= self.deadline || self.attempts.iter().all(Attempt::has_failed) {
            return Err(self.account());
        }
        Ok(None)
    }

    /// The one attempt that goes on, because the listener has answered it.
    fn chosen(&self) -> Option<usize> {
        let is_answered = |handshake: &Handshake| handshake.stage() > Stage::Greeting;
        self.attempts.iter().position(|attempt| attempt.handshake().is_some_and(is_answered))
    }

    pub fn has_met_disagreement(&self) -> bool {
        use Refusal::{HasNoTls, NeedsTls, Secret, Version};
        let mut setbacks = self.attempts.iter().filter_map(|attempt| attempt.setback.as_ref());
        setbacks.any(|setback| {
            matches!(setback, Setback::Refused(Version(_) | Secret | NeedsTls | HasNoTls))
        })
    }

    /// For a dial that has failed.
    pub fn failure(&self) -> DialFailure {
        let failure = |attempt: &Attempt| match (&attempt.state, &attempt.setback) {
            (State::Failed, Some(setback)) => DialFailure::of(setback),
            // It broke off after the proof.
            (State::Failed, None) => DialFailure::Refused,
            _ => DialFailure::Network,
        };
        self.attempts.iter().map(failure).max().unwrap_or(DialFailure::Refused)
    }

    /// Each address, and why it has led nowhere.
    pub fn account(&self) -> String {
        let line = |attempt: &Attempt| {
            let why = match (attempt.handshake(), &attempt.setback) {
                (_, Some(setback)) => setback.to_string(),
                (None, None) => "not tried".to_owned(),
                (Some(handshake), None) if handshake.is_connecting() => "no answer".to_owned(),
                (Some(_), None) => "connected, but the handshake got no answer".to_owned(),
            };
            format!("{}: {why}", attempt.address)
        };
        self.attempts.iter().map(line).collect::<Vec<_>>().join("; ")
    }
}

impl Attempt {
    fn handshake(&self) -> Option<&Handshake> {
        match &self.state {
            State::Running(handshake) => Some(handshake),
            _ => None,
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed)
    }

    fn fail(&mut self, setback: Setback, now: Duration) {
        // A full gate's reset may overtake its reason.
        let was_turned_away = match &setback {
            Setback::Refused(refusal) => *refusal == Refusal::Busy,
            Setback::Io(cause) => {
                matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
            }
        };
        self.setback = Some(setback);
        self.state = State::Failed;
        if was_turned_away {
            // From 5 ms to half a second, and at random so that a crowd does not return as one.
            let [jitter] = random().unwrap_or([0]);
            let pause = Duration::from_micros(5_000 + 15 * u64::from(jitter));
            self.state = State::Due(now + pause * (1 << self.rebuffs.min(6)));
            self.rebuffs += 1;
        }
    }
}
