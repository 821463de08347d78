//! Meeting at rank 0, as rank 0: it gathers the entries, and deals the log to all.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::connection::{Channel, Closed, PART_BYTES, Word, hung_up, to_bits};
use super::deadline::BootstrapDeadline;
use super::entry::{Entry, missing};
use super::{Remote, Rendezvous, STRAGGLER_GRACE, WITHDRAWAL_PATIENCE};
use crate::error::{Error, ErrorKind, OsContext, Result, warn};
use crate::limits;
use crate::net::{Arrival, Gate};
use crate::stream::Limit;
use crate::sys::socket::{Listener, MAX_MESSAGE_BYTES};
use crate::sys::wake::poll;

/// Another job's store holds a port only while that job forms, which is usually no longer than this.
const WARN_OF_PORT_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Host {
    /// Open during the first exchange only.
    listener: Option<Listener>,
    gate: Option<Gate>,
    visitors: Vec<Visitor>,
}

struct Visitor {
    channel: Channel,
    rank: Option<usize>,
    may_have_spoken: bool,
    /// How many ranks it last heard were missing.
    told: Option<usize>,
}

impl Host {
    pub fn open(
        rendezvous: &Rendezvous,
        size: usize,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Self> {
        make_room(size)?;
        let listener = match Listener::bind(&rendezvous.socket_name()) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                return Err(Error::invalid(format_args!(
                    "another process is rank 0 of job {:?}; give each job its own ALLFOLD_JOB",
                    rendezvous.job
                )));
            }
            bound => bound.trying_to("listen for the other ranks")?,
        };
        Ok(Self {
            listener: Some(listener),
            gate: open_gate(&rendezvous.remote, deadline)?,
            ..Self::default()
        })
    }

    pub fn admit(&mut self, channel: Channel) {
        self.visitors.push(Visitor { channel, rank: None, may_have_spoken: true, told: None });
    }

    /// Returns the log.
    pub fn exchange(
        &mut self,
        own: &Entry,
        hint: &str,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Vec<u8>> {
        let mut at_fault = Vec::new();
        let listening =
            self.gate.as_ref().map(|it| format!("; rank 0 listens at {}", it.contact()));
        let outcome =
            self.gather(own, &mut at_fault, &(listening.unwrap_or_default() + hint), deadline);
        if let Err(error) = &outcome
            && error.kind() == ErrorKind::System
        {
            self.turn_all_away(error, own.size);
        }
        // Before anyone hears the outcome, so that a rank that forms again cannot reach these.
        (self.listener, self.gate) = (None, None);
        let outcome = outcome.and_then(|log| self.deal(&log, deadline).map(|()| log));
        outcome.inspect_err(|error| {
            let word = Word::failure(error, 0).write();
            for visitor in self.visitors.iter_mut().chain(&mut at_fault) {
                visitor.channel.send(&word);
            }
        })
    }

    /// When rank 0 has run out of descriptors. Each rank that it tells frees one for the next.
    fn turn_all_away(&mut self, error: &Error, size: usize) {
        let (word, mut limit) =
            (Word::failure(error, 0).write(), Limit::after(WITHDRAWAL_PATIENCE));
        let mut told = 0;
        loop {
            for mut visitor in self.visitors.drain(..) {
                visitor.channel.send(&word);
                told += 1;
            }
            let (true, Ok(nap)) = (told < size - 1, limit.look()) else { return };
            // It fails again whenever the descriptors run out.
            let _ = self.accept();
            if self.visitors.is_empty() {
                std::thread::sleep(nap);
            }
        }
    }

    /// Those `at_fault` have made the forming fail, and only wait to hear so.
    fn gather(
        &mut self,
        own: &Entry,
        at_fault: &mut Vec<Visitor>,
        hint: &str,
        deadline: &mut BootstrapDeadline<'_>,
    ) -> Result<Vec<u8>> {
        let mut scratch = vec![0; MAX_MESSAGE_BYTES];
        let mut places = vec![None; own.size];
        own.clone().take_place(&mut places)?;
        let (mut fault, mut next_news) = (None, Instant::now());
        loop {
            self.accept()?;
            for index in (0..self.visitors.len()).rev() {
                match self.visitors[index].hear(own, &mut places, &mut scratch) {
                    Ok(true) => {}
                    Ok(false) => drop(self.visitors.swap_remove(index)),
                    Err(error) => {
                        fault.get_or_insert((error, Instant::now()));
                        at_fault.push(self.visitors.swap_remove(index));
                    }
                }
            }
            let missing = missing(&places);
            let is_due = |fault: &mut (Error, Instant)| {
                missing.is_empty() || fault.1.elapsed() >= STRAGGLER_GRACE
            };
            if let Some((error, _)) = fault.take_if(is_due) {
                return Err(error);
            }
            if missing.is_empty() {
                return Ok(places.iter().flatten().flat_map(Entry::write).collect());
            }
            // Telling all ranks of each arrival would take N² messages.
            if Instant::now() >= next_news {
                self.announce(&missing, own.size);
                next_news = Instant::now() + Duration::from_micros(100) * own.size as u32;
            }
            // With no descriptor to accept them with, the missing ranks may all be waiting.
            let shortage = || limits::check_descriptors().err();
            let more = || shortage().map_or(hint.to_owned(), |error| format!("; rank 0 {error}"));
            let nap = deadline.nap_asking(|| Ok((missing.clone(), more())));
            let first_error = |error| {
                let withdrawal = places.iter().flatten().find_map(Entry::verdict);
                withdrawal.or(fault.clone().map(|first| first.0)).or_else(shortage).unwrap_or(error)
            };
            self.wait(nap.map_err(first_error)?);
        }
    }

    fn accept(&mut self) -> Result<()> {
        while let Some(listener) = &self.listener
            && let Some(socket) = listener.accept().trying_to("accept a rank")?
        {
            self.admit(Channel::unix(socket));
        }
        for arrival in self.gate.as_mut().map(Gate::advance).unwrap_or_default() {
            if let Arrival::Accepted { auth_stream, .. } = arrival {
                self.admit(Channel::tcp(auth_stream));
            }
        }
        Ok(())
    }

    fn announce(&mut self, missing: &[usize], size: usize) {
        let word = Word::Missing(&to_bits(missing, size)).write();
        for visitor in &mut self.visitors {
            if visitor.channel.flush() && visitor.told.replace(missing.len()) != Some(missing.len())
            {
                visitor.channel.send(&word);
            }
        }
    }

    fn wait(&mut self, nap: Duration) {
        let mut fds: Vec<_> =
            self.visitors.iter().map(|visitor| visitor.channel.poll_fd(PollFlags::IN)).collect();
        fds.extend(self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
        fds.extend(self.gate.iter().flat_map(Gate::poll_fds));
        poll(&mut fds, Some(nap));
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        for (visitor, is_ready) in self.visitors.iter_mut().zip(ready) {
            visitor.may_have_spoken = is_ready;
        }
    }

    /// A part is queued only once the one before has left, or rank 0 would hold N copies.
    fn deal(&mut self, log: &[u8], deadline: &mut BootstrapDeadline<'_>) -> Result<()> {
        let count = log.len().div_ceil(PART_BYTES);
        let part = |(bytes, number)| Word::Part(bytes, number == count).write();
        let parts: Vec<_> = log.chunks(PART_BYTES).zip(1..).map(part).collect();
        self.visitors.retain(|visitor| visitor.rank.is_some());
        let mut slow: Vec<_> = self.visitors.iter_mut().map(|slow| (slow, parts.iter())).collect();
        loop {
            slow.retain_mut(|(visitor, parts)| {
                while visitor.channel.flush() {
                    let Some(part) = parts.next() else {
                        visitor.told = None;
                        return false;
                    };
                    visitor.channel.send(part);
                }
                true
            });
            let mut ranks: Vec<_> = slow.iter().filter_map(|slow| slow.0.rank).collect();
            if ranks.is_empty() {
                return Ok(());
            }
            ranks.sort_unstable();
            let fds = slow.iter().map(|slow| slow.0.channel.poll_fd(PollFlags::OUT));
            poll(&mut fds.collect::<Vec<_>>(), Some(deadline.nap(&ranks)?));
        }
    }
}

impl Visitor {
    /// Returns whether to keep the connection.
    fn hear(
        &mut self,
        own: &Entry,
        places: &mut [Option<Entry>],
        scratch: &mut [u8],
    ) -> Result<bool> {
        while self.may_have_spoken {
            let message = match self.channel.receive(scratch) {
                Ok(Some(message)) => message,
                Ok(None) => break,
                Err(Closed) => return self.rank.map_or(Ok(false), |rank| Err(hung_up(rank))),
            };
            let entry = match postcard::from_bytes(&message) {
                Ok(Word::Entry(mut log)) => own.read_next(&mut log),
                Ok(Word::Failed(kind, ranks, how)) if self.rank.is_some() => {
                    return Err(Error::blaming(kind, ranks, how));
                }
                _ => Err(Error::invalid("a rank's message is garbled")),
            };
            let entry = match entry {
                Err(error) if self.rank.is_none() && !error.kind().is_verdict() => {
                    return Ok(false);
                }
                entry => entry?,
            };
            self.rank.get_or_insert(entry.rank);
            let has_withdrawn = entry.failure.is_some();
            entry.take_place(places)?;
            // The log will tell the others, however late they come, so this rank need not stay.
            if has_withdrawn {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn open_gate(remote: &Remote, deadline: &mut BootstrapDeadline<'_>) -> Result<Option<Gate>> {
    let Remote::Open { address, id, settings, .. } = remote else { return Ok(None) };
    let ips = remote.own_addresses()?;
    let taken = format!(
        "rank 0 cannot gather the ranks at {address}, since that port is taken; name another with \
         ALLFOLD_STORE=host:port"
    );
    let mut warn_at = Some(Instant::now() + WARN_OF_PORT_AFTER);
    loop {
        if let Some(gate) = Gate::open_at(settings, &ips, address.port, *id)? {
            return Ok(Some(gate));
        }
        if warn_at.take_if(|time| *time <= Instant::now()).is_some() {
            warn(&format!("{taken}, or wait for it"));
        }
        std::thread::sleep(deadline.nap_quietly(|| Error::new(ErrorKind::System, &taken))?);
    }
}

/// Rank 0 needs a descriptor for each rank, and the usual soft limit is 1,024.
fn make_room(size: usize) -> Result<()> {
    limits::make_room_for_descriptors(size);
    match limits::descriptors() {
        most if most > size as u64 => Ok(()),
        most => {
            let how = format!(
                "rank 0 needs a descriptor for each of {size} ranks; raise `ulimit -n`, which is \
                 {most}"
            );
            Err(Error::new(ErrorKind::System, how))
        }
    }
}
