//! Meeting on one host with no store: rank 0 listens on a Unix socket named after the job.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};

use super::{STRAGGLER_GRACE, Vigil, read_entry, write_entry};
use crate::error::{Error, ErrorKind, OsContext, Result};
use crate::member::{Card, Epoch};
use crate::sys::socket::{Listener, MAX_MESSAGE_BYTES, Received, Socket};
use crate::sys::wake::poll;

/// What rank 0 tells the others. A rank that gives up sends it a `Failed` too.
#[derive(Serialize, Deserialize)]
enum Reply {
    Missing(Vec<usize>),
    Cards(Vec<Card>),
    Failed(ErrorKind, Vec<usize>, String),
}

/// Returns every rank's card.
pub(crate) fn exchange(
    job: &str,
    card: &Card,
    rank: usize,
    size: usize,
    vigil: &mut Vigil<'_>,
) -> Result<Vec<Card>> {
    let address = format!("job/{:032x}", Epoch::from_facts(&job).0);
    if rank != 0 {
        return visit(&address, &write_entry(card, rank, size), rank, vigil);
    }
    let listener = match Listener::bind(&address) {
        Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
            return Err(Error::invalid(format_args!(
                "another process is rank 0 of job {job:?}; give each job its own ALLFOLD_JOB"
            )));
        }
        bound => bound.trying_to("listen for the other ranks")?,
    };
    let mut host = Host { cards: vec![None; size], guests: Vec::new(), at_fault: Vec::new() };
    host.cards[0] = Some(card.clone());
    let outcome = host.gather(&listener, vigil);
    // Before anyone hears the outcome, so that a rank that forms again cannot reach this socket.
    drop(listener);
    match outcome {
        Ok(()) => host.deal(vigil),
        Err(error) => {
            host.guests.extend(host.at_fault.drain(..).map(|socket| (socket, None)));
            host.announce(&Reply::failure(&error, 0));
            Err(error)
        }
    }
}

impl Reply {
    fn failure(error: &Error, own_rank: usize) -> Self {
        match error.kind() {
            ErrorKind::Interrupted => Self::Failed(
                ErrorKind::Aborted,
                vec![own_rank],
                format!("rank {own_rank} was interrupted"),
            ),
            kind => Self::Failed(kind, error.ranks().to_vec(), error.to_string()),
        }
    }

    /// Returns false if it has to be sent again.
    fn send(&self, socket: &Socket) -> bool {
        let bytes = postcard::to_stdvec(self).unwrap_or_default();
        socket.send(&bytes, &[]).unwrap_or(true)
    }
}

struct Host {
    cards: Vec<Option<Card>>,
    /// Connections, with their rank once they have said it.
    guests: Vec<(Socket, Option<usize>)>,
    /// Connections that have made the forming fail, and only wait to hear so.
    at_fault: Vec<Socket>,
}

impl Host {
    fn missing(&self) -> Vec<usize> {
        (0..self.cards.len()).filter(|&rank| self.cards[rank].is_none()).collect()
    }

    fn announce(&self, reply: &Reply) {
        for (socket, _) in &self.guests {
            reply.send(socket);
        }
    }

    fn gather(&mut self, listener: &Listener, vigil: &mut Vigil<'_>) -> Result<()> {
        let mut buffer = vec![0; MAX_MESSAGE_BYTES];
        let mut announced = Vec::new();
        let mut fault = None;
        loop {
            while let Some(socket) = listener.accept().trying_to("accept a rank")? {
                self.guests.push((socket, None));
            }
            for index in (0..self.guests.len()).rev() {
                match self.hear(index, &mut buffer) {
                    Ok(true) => {}
                    Ok(false) => drop(self.guests.swap_remove(index)),
                    Err(error) => {
                        fault.get_or_insert((error, Instant::now()));
                        self.at_fault.push(self.guests.swap_remove(index).0);
                    }
                }
            }
            let missing = self.missing();
            let is_due = |fault: &mut (Error, Instant)| {
                missing.is_empty() || fault.1.elapsed() >= STRAGGLER_GRACE
            };
            if let Some((error, _)) = fault.take_if(is_due) {
                return Err(error);
            }
            if missing.is_empty() {
                return Ok(());
            }
            if missing != announced {
                self.announce(&Reply::Missing(missing.clone()));
            }
            let sockets = self.guests.iter().map(|guest| PollFd::new(&guest.0, PollFlags::IN));
            let mut fds: Vec<_> = sockets.chain([PollFd::new(listener, PollFlags::IN)]).collect();
            let nap = vigil.nap(&missing);
            poll(
                &mut fds,
                Some(nap.map_err(|error| fault.clone().map_or(error, |first| first.0))?),
            );
            announced = missing;
        }
    }

    /// Returns whether to keep the connection.
    fn hear(&mut self, index: usize, buffer: &mut [u8]) -> Result<bool> {
        let (socket, known_rank) = &mut self.guests[index];
        let (rank, card) = match (socket.receive(buffer), *known_rank) {
            (Received::Nothing, _) => return Ok(true),
            (Received::Message(bytes, _), Some(_)) => {
                return match postcard::from_bytes(bytes) {
                    Ok(Reply::Failed(kind, ranks, how)) => Err(Error::blaming(kind, ranks, how)),
                    _ => Ok(true),
                };
            }
            (Received::Closed, None) => return Ok(false),
            (Received::Closed, Some(rank)) => {
                let how = format!("rank {rank} closed its connection before all ranks had joined");
                return Err(Error::blaming(ErrorKind::Unreachable, vec![rank], how));
            }
            (Received::Message(entry, _), None) => match read_entry(entry, 0, self.cards.len()) {
                Err(error) if !error.kind().is_verdict() => return Ok(false),
                entry => entry?,
            },
        };
        if let Some(first) = &self.cards[rank] {
            let how = format!("two processes are rank {rank}: ({first}) and ({card})");
            return Err(Error::blaming(ErrorKind::Mismatch, vec![rank], how));
        }
        self.cards[rank] = Some(card);
        *known_rank = Some(rank);
        Ok(true)
    }

    fn deal(mut self, vigil: &mut Vigil<'_>) -> Result<Vec<Card>> {
        let cards: Vec<_> = self.cards.into_iter().flatten().collect();
        let reply = Reply::Cards(cards.clone());
        loop {
            self.guests.retain(|(socket, rank)| rank.is_some() && !reply.send(socket));
            let mut slow: Vec<_> = self.guests.iter().filter_map(|guest| guest.1).collect();
            if slow.is_empty() {
                return Ok(cards);
            }
            slow.sort_unstable();
            std::thread::sleep(vigil.nap(&slow)?);
        }
    }
}

fn visit(address: &str, entry: &[u8], rank: usize, vigil: &mut Vigil<'_>) -> Result<Vec<Card>> {
    let mut pause = Duration::from_micros(200);
    let socket = loop {
        match Socket::connect(address) {
            Ok(socket) => break socket,
            Err(cause)
                if matches!(
                    cause.kind(),
                    io::ErrorKind::ConnectionRefused | io::ErrorKind::WouldBlock
                ) => {}
            Err(cause) => return Err(cause).trying_to("connect to rank 0"),
        }
        pause = vigil.nap(&[0])?.min(pause * 2);
        std::thread::sleep(pause);
    };
    // If this fails, rank 0 has gone, and the loop below says so.
    let _ = socket.send(entry, &[]);

    let mut buffer = vec![0; MAX_MESSAGE_BYTES];
    let mut missing = vec![0];
    loop {
        let reply = match socket.receive(&mut buffer) {
            Received::Message(bytes, _) => postcard::from_bytes(bytes).ok(),
            Received::Closed => None,
            Received::Nothing => {
                // Or else rank 0 would blame this rank for closing its connection.
                let say_why = |error: &Error| _ = Reply::failure(error, rank).send(&socket);
                let nap = vigil.nap(&missing).inspect_err(say_why)?;
                poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(nap));
                continue;
            }
        };
        match reply {
            Some(Reply::Missing(ranks)) => missing = ranks,
            Some(Reply::Cards(cards)) => return Ok(cards),
            Some(Reply::Failed(kind, ranks, how)) => return Err(Error::blaming(kind, ranks, how)),
            None => {
                let how = "rank 0 closed its connection before all ranks had joined";
                return Err(Error::blaming(ErrorKind::Unreachable, vec![0], how));
            }
        }
    }
}
