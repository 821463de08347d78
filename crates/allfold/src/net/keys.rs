//! The Ed25519 keys that identify ranks when the job has no secret, and random bytes for keys and
//! nonces.

use std::io;
use std::sync::Arc;

use allfold_proto::membership::PublicKey;
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair as _, UnparsedPublicKey};

pub(super) const SIGNATURE_BYTES: usize = 64;

pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.map(|()| bytes).map_err(|_| io::Error::other("Linux gives no random numbers"))
}

pub(super) fn has_signed(key: PublicKey, message: &[u8], signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&ED25519, key.0).verify(message, signature).is_ok()
}

/// The private key never leaves the process.
#[derive(Clone)]
pub(super) struct KeyPair(Arc<Ed25519KeyPair>);

impl KeyPair {
    pub fn generate() -> io::Result<Self> {
        let pair = Ed25519KeyPair::from_seed_unchecked(&random::<32>()?);
        pair.map(|pair| Self(Arc::new(pair))).map_err(|cause| io::Error::other(cause.to_string()))
    }

    pub fn public(&self) -> PublicKey {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(self.0.public_key().as_ref());
        PublicKey(bytes)
    }

    pub fn sign(&self, message: &[u8]) -> impl AsRef<[u8]> + use<> {
        self.0.sign(message)
    }
}
