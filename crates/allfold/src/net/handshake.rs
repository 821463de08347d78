//! Runs one handshake on one socket, as the caller or as the listener. `greeting.rs` defines the
//! messages.

use std::io;
use std::net::SocketAddr;

use allfold_proto::membership::PublicKey;
use rustix::event::{PollFd, PollFlags};

use super::auth_stream::{AuthStream, drain, fill};
use super::greeting;
use super::greeting::{Credentials, Refusal, Transcript};
use super::keys::random;
use super::tls::TlsConfigs;
use crate::sys::tcp::TcpStream;

#[derive(Debug, thiserror::Error)]
pub(super) enum HandshakeError {
    #[error("{0}")]
    Refused(Refusal),
    #[error("{}", crate::error::describe_os_error(.0))]
    Io(#[from] io::Error),
}

impl From<Refusal> for HandshakeError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// What one end of a handshake is waiting for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum HandshakeStage {
    /// The other end's first message.
    Greeting,
    /// The end of TLS's own handshake, if there is one.
    Securing,
    /// The other end's second message. A caller has sent its proof.
    Proving,
    Done,
}

pub(super) struct Handshake {
    auth_stream: AuthStream,
    transcript: Transcript,
    stage: HandshakeStage,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// At the listener's end, once the proof has come: the note, and the key that signed it.
    caller: Option<(Vec<u8>, PublicKey)>,
}

impl Handshake {
    pub fn accepted(stream: TcpStream, credentials: Credentials) -> Self {
        Self {
            auth_stream: AuthStream { stream, tls: None },
            transcript: Transcript::new(credentials),
            stage: HandshakeStage::Greeting,
            inbox: Vec::new(),
            outbox: Vec::new(),
            caller: None,
        }
    }

    pub fn calling(
        address: SocketAddr,
        listener: [u8; 8],
        credentials: Credentials,
        uses_tls: bool,
    ) -> io::Result<Self> {
        let mut this = Self::accepted(TcpStream::connect(address)?, credentials);
        this.outbox = this.transcript.hello(uses_tls, listener, address, random()?);
        Ok(this)
    }

    pub fn stage(&self) -> HandshakeStage {
        self.stage
    }

    pub fn is_connecting(&self) -> bool {
        self.stage == HandshakeStage::Greeting && !self.outbox.is_empty()
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        let is_writing = !self.outbox.is_empty()
            || self.auth_stream.tls.as_ref().is_some_and(|session| session.wants_write());
        PollFd::new(&self.auth_stream, if is_writing { PollFlags::OUT } else { PollFlags::IN })
    }

    /// Advances the caller's side as far as it can without blocking. Returns whether it is done.
    pub fn call(&mut self, tls: Option<&TlsConfigs>, note: &[u8]) -> Result<bool, HandshakeError> {
        while drain(&mut self.auth_stream, &mut self.outbox)? {
            match self.stage {
                HandshakeStage::Greeting => {
                    if self.auth_stream.stream.is_its_own_peer() {
                        return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
                    }
                    let is_whole = self.fill(greeting::CHALLENGE_BYTES);
                    greeting::check_answer(&self.inbox)?;
                    if !is_whole? {
                        break;
                    }
                    self.transcript.verify_challenge(&std::mem::take(&mut self.inbox))?;
                    self.stage = HandshakeStage::Securing;
                }
                HandshakeStage::Securing => {
                    if !self.secure(tls, TlsConfigs::call)? {
                        break;
                    }
                    // If this process was suspended, the listener may have timed out. Check now,
                    // because dialling again is safe only while the proof is unsent.
                    if self.auth_stream.stream.is_closed() {
                        return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                    }
                    (self.outbox, self.stage) =
                        (self.transcript.proof(note), HandshakeStage::Proving);
                }
                HandshakeStage::Proving => {
                    if !self.fill(greeting::WELCOME_BYTES)? {
                        break;
                    }
                    self.transcript.verify_welcome(&self.inbox)?;
                    self.stage = HandshakeStage::Done;
                }
                HandshakeStage::Done => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Advances the listener's side as far as it can without blocking. Returns whether it is done.
    /// Unless `has_room`, it refuses even a valid hello.
    pub fn answer(
        &mut self,
        tls: Option<&TlsConfigs>,
        id: [u8; 8],
        has_room: bool,
    ) -> Result<bool, HandshakeError> {
        while drain(&mut self.auth_stream, &mut self.outbox)? {
            match self.stage {
                HandshakeStage::Greeting => {
                    let is_whole = self.fill(greeting::HELLO_BYTES);
                    greeting::check_opening(&self.inbox)?;
                    if !is_whole? {
                        break;
                    }
                    let hello = std::mem::take(&mut self.inbox);
                    self.transcript.verify_hello(&hello, tls.is_some(), id)?;
                    if !has_room {
                        return Err(Refusal::Busy.into());
                    }
                    self.outbox = self.transcript.challenge(random()?);
                    self.stage = HandshakeStage::Securing;
                }
                HandshakeStage::Securing => {
                    if !self.secure(tls, TlsConfigs::answer)? {
                        break;
                    }
                    self.stage = HandshakeStage::Proving;
                }
                HandshakeStage::Proving => {
                    if !self.fill(greeting::PROOF_BYTES)? {
                        break;
                    }
                    self.caller = Some(self.transcript.verify_proof(&self.inbox)?);
                    (self.outbox, self.stage) = (self.transcript.welcome(), HandshakeStage::Done);
                }
                HandshakeStage::Done => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Closes, and tells the caller why if it is still waiting for a challenge.
    pub fn refuse(mut self, refusal: Refusal) {
        if let (HandshakeStage::Greeting, Some(message)) = (self.stage, refusal.message()) {
            let _ = self.auth_stream.write(&message);
        }
    }

    /// The connection and, at the listener's end, the caller's note and key.
    pub fn finish(mut self) -> (AuthStream, Option<(Vec<u8>, PublicKey)>) {
        if let Some(session) = &mut self.auth_stream.tls {
            session.trust();
        }
        (self.auth_stream, self.caller)
    }

    fn fill(&mut self, len: usize) -> io::Result<bool> {
        fill(&mut self.auth_stream, &mut self.inbox, len)
    }

    fn secure(
        &mut self,
        tls: Option<&TlsConfigs>,
        start: fn(&TlsConfigs) -> io::Result<Box<super::tls::TlsSession>>,
    ) -> io::Result<bool> {
        let Some(configs) = tls else { return Ok(true) };
        let session = match &mut self.auth_stream.tls {
            Some(session) => session,
            none => none.insert(start(configs)?),
        };
        let binding = session.negotiate(&mut self.auth_stream.stream)?;
        Ok(binding.map(|binding| self.transcript.bind(binding)).is_some())
    }
}
