//! Takes the place of `tls.rs` without the feature `tls`. Its types have no values, so no
//! connection can believe that it is encrypted.

use std::convert::Infallible;
use std::io;

use crate::sys::tcp::TcpStream;

const REASON: &str = "allfold was built without its Cargo feature `tls`";

pub(super) fn check_available() -> Result<(), &'static str> {
    Err(REASON)
}

pub(super) struct TlsConfigs(Infallible);

impl TlsConfigs {
    pub fn new() -> Result<Self, &'static str> {
        Err(REASON)
    }

    pub fn call(&self) -> io::Result<Box<TlsSession>> {
        match self.0 {}
    }

    pub fn answer(&self) -> io::Result<Box<TlsSession>> {
        match self.0 {}
    }
}

pub(super) struct TlsSession(Infallible);

impl TlsSession {
    pub fn negotiate(&mut self, _: &mut TcpStream) -> io::Result<Option<[u8; 32]>> {
        match self.0 {}
    }

    pub fn trust(&mut self) {
        match self.0 {}
    }

    pub fn wants_write(&self) -> bool {
        match self.0 {}
    }

    pub fn read(&mut self, _: &mut TcpStream, _: &mut [u8]) -> io::Result<usize> {
        match self.0 {}
    }

    pub fn write(&mut self, _: &mut TcpStream, _: &[u8]) -> io::Result<usize> {
        match self.0 {}
    }

    pub fn flush(&mut self, _: &mut TcpStream) -> io::Result<bool> {
        match self.0 {}
    }
}
