//! Encrypts a stream with TLS 1.3, without certificates.
//!
//! A listener generates a key, and a caller accepts any key. What rules out a man in the middle is
//! allfold's handshake around TLS: each end signs the session's channel *binding*, which a relay
//! cannot make the same on both of its sides.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, Connection, DigitallySignedStruct, ServerConfig, SignatureScheme};

use crate::sys::tcp::{TcpStream, unless_blocked};

/// What the other end may send before it has proven the secret.
const MAX_HANDSHAKE_BYTES: usize = 8 << 10;
const RECORD_HEADER_BYTES: usize = 5;
const INBOUND_BYTES: usize = 64 << 10;

/// Only `tls_disabled.rs`, which replaces this file without the feature `tls`, has a reason to give.
pub(super) fn check_available() -> Result<(), &'static str> {
    Ok(())
}

/// The configurations that all sessions of one peer listener share.
pub(super) struct TlsConfigs {
    caller: Arc<ClientConfig>,
    listener: Arc<ServerConfig>,
}

impl TlsConfigs {
    pub fn new() -> Result<Self, rustls::Error> {
        // rustls has deprecated ring for having no post-quantum key exchange. The provider that
        // has one takes much longer to build.
        #[allow(deprecated)]
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![TLS13_AES_128_GCM_SHA256],
            ..rustls::crypto::ring::default_provider()
        });
        let verifier = AnyKey(provider.signature_verification_algorithms);
        let mut caller = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        caller.resumption = Resumption::disabled();

        let pair = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
            .map_err(|_| rustls::Error::FailedToGetRandomBytes)?;
        let key =
            rustls::crypto::ring::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(pair.as_ref()))?;
        let public = key.public_key().map(|public| CertificateDer::from(public.to_vec()));
        let key = Arc::new(CertifiedKey::new(public.into_iter().collect(), key));
        let mut listener = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        listener.send_tls13_tickets = 0;
        Ok(Self { caller: Arc::new(caller), listener: Arc::new(listener) })
    }

    pub fn call(&self) -> io::Result<Box<TlsSession>> {
        let nameless = ServerName::from(std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED));
        TlsSession::new(rustls::ClientConnection::new(self.caller.clone(), nameless))
    }

    pub fn answer(&self) -> io::Result<Box<TlsSession>> {
        TlsSession::new(rustls::ServerConnection::new(self.listener.clone()))
    }
}

pub(super) struct TlsSession {
    connection: Connection,
    /// Bytes from the socket. rustls would fetch them 4 KiB at a time.
    inbound: Vec<u8>,
    unread: Range<usize>,
    /// `None` once the handshake has ended.
    limiter: Option<HandshakeLimiter>,
}

impl TlsSession {
    fn new(connection: Result<impl Into<Connection>, rustls::Error>) -> io::Result<Box<Self>> {
        let connection = connection.map_err(io::Error::other)?.into();
        let (inbound, limiter) = (vec![0; INBOUND_BYTES], Some(HandshakeLimiter::default()));
        Ok(Box::new(Self { connection, inbound, unread: 0..0, limiter }))
    }

    /// Runs TLS's own handshake. Once that is over, returns the binding.
    pub fn negotiate(&mut self, stream: &mut TcpStream) -> io::Result<Option<[u8; 32]>> {
        while self.flush(stream)? {
            if !self.connection.is_handshaking() {
                let label = b"EXPORTER-Channel-Binding";
                let binding = self.connection.export_keying_material([0; 32], label, None);
                return binding.map(Some).map_err(io::Error::other);
            }
            match unless_blocked(self.pull(stream))? {
                Some(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Some(_) => {}
                None => break,
            }
        }
        Ok(None)
    }

    /// Call this once the other end is authenticated. The session then reads ahead, without limit.
    pub fn trust(&mut self) {
        self.limiter = None;
    }

    pub fn wants_write(&self) -> bool {
        self.connection.wants_write()
    }

    pub fn read(&mut self, stream: &mut TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(count) = unless_blocked(self.connection.reader().read(buffer))? {
                return Ok(count);
            }
            // A killed process sends no `close_notify`, and every message here knows its length.
            if self.pull(stream)? == 0 {
                return Ok(0);
            }
        }
    }

    pub fn write(&mut self, stream: &mut TcpStream, bytes: &[u8]) -> io::Result<usize> {
        if !self.flush(stream)? {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let count = self.connection.writer().write(bytes)?;
        self.flush(stream)?;
        Ok(count)
    }

    pub fn flush(&mut self, stream: &mut TcpStream) -> io::Result<bool> {
        while self.connection.wants_write() {
            if unless_blocked(self.connection.write_tls(stream))?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Hands rustls some more bytes. Returns 0 if there will be none.
    fn pull(&mut self, stream: &mut TcpStream) -> io::Result<usize> {
        if self.unread.is_empty() {
            let most =
                self.limiter.as_ref().map_or(Ok(INBOUND_BYTES), HandshakeLimiter::allowance)?;
            self.unread = 0..stream.read(&mut self.inbound[..most])?;
            if let Some(limiter) = &mut self.limiter {
                limiter.count(&self.inbound[self.unread.clone()]);
            }
            if self.unread.is_empty() {
                return Ok(0);
            }
        }
        let count = self.connection.read_tls(&mut &self.inbound[self.unread.clone()])?;
        self.unread.start += count;
        let invalid = |cause| io::Error::new(io::ErrorKind::InvalidData, format!("TLS: {cause}"));
        self.connection.process_new_packets().map_err(invalid)?;
        Ok(count)
    }
}

/// Bounds the bytes of a handshake, and keeps each read inside one TLS record. That way, whatever
/// follows the handshake stays in the socket, where `poll` sees it.
#[derive(Default)]
struct HandshakeLimiter {
    header: Vec<u8>,
    body_left: usize,
    total: usize,
}

impl HandshakeLimiter {
    fn allowance(&self) -> io::Result<usize> {
        if self.total + self.body_left > MAX_HANDSHAKE_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the handshake is too long"));
        }
        Ok(if self.body_left > 0 {
            self.body_left
        } else {
            RECORD_HEADER_BYTES - self.header.len()
        })
    }

    fn count(&mut self, bytes: &[u8]) {
        self.total += bytes.len();
        if self.body_left > 0 {
            self.body_left -= bytes.len();
            return;
        }
        self.header.extend(bytes);
        if let [_, _, _, high, low] = self.header[..] {
            self.body_left = u16::from_be_bytes([high, low]).into();
            self.header.clear();
        }
    }
}

/// Checks only that the listener holds the key that it shows.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = key.as_ref().into();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
