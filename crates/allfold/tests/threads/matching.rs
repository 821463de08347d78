//! Which receive gets which message, in random programs, against a model with two plain lists.

use allfold::{Buffer, Group, Message, Source, Status, Stream, Tag, Work};
use fastrand::Rng;

use crate::support::{DEFAULT_TIMEOUT, hold, pair, read, seed, world};

const RANKS: usize = 3;
const TAGS: [u64; 3] = [0, 1, u64::MAX];

/// In elements: always eager, eager while the budget lasts, and never eager.
const LENGTHS: [usize; 3] = [1, 1500, 2100];

/// Its elements all hold its id, which grows with the order of the sends.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Sent {
    id: u64,
    source: usize,
    tag: u64,
}

#[derive(Clone, Copy, Debug)]
struct Filter(Source, Tag);

impl Filter {
    fn random(rng: &mut Rng, senders: usize) -> Self {
        let source = if rng.u8(..3) == 0 { Source::Any } else { rng.usize(..senders).into() };
        Self(source, if rng.u8(..3) == 0 { Tag::Any } else { random_tag(rng).into() })
    }

    fn fits(self, sent: &Sent) -> bool {
        [Source::Any, sent.source.into()].contains(&self.0)
            && [Tag::Any, sent.tag.into()].contains(&self.1)
    }
}

fn random_tag(rng: &mut Rng) -> u64 {
    TAGS[rng.usize(..TAGS.len())]
}

struct Receive {
    filter: Filter,
    room: Buffer<u64>,
    work: Work,
}

impl Receive {
    fn post(group: &Group, stream: &Stream, filter: Filter, len: usize) -> Self {
        let (queue, room) = (group.queue_on(stream), Buffer::from(vec![u64::MAX; len]));
        let work = match filter.1 {
            Tag::Is(tag) => queue.recv(&room, filter.0, tag),
            _ => queue.recv_any_tag(&room, filter.0),
        };
        Self { filter, room, work: work.unwrap() }
    }

    fn wait(&self) -> Sent {
        self.work.wait_timeout(DEFAULT_TIMEOUT).unwrap();
        let (source, tag) = (self.work.source().unwrap(), self.work.tag().unwrap());
        Sent { id: id_in(&read(&self.room)), source, tag }
    }
}

fn id_in(data: &[u64]) -> u64 {
    assert!(data.iter().all(|&element| element == data[0]));
    data[0]
}

/// A program that one thread runs on all ranks, with the model beside it. Rank 0 receives.
struct Program {
    groups: Vec<Group>,
    len: usize,
    sends: u64,
    /// In the order of their sends.
    waiting: Vec<Sent>,
    /// In the order of their calls. None of them fits a waiting message.
    posted: Vec<Receive>,
    claimed: Vec<(Sent, Message)>,
}

impl Program {
    fn send(&mut self, source: usize, tag: u64) {
        let sent = Sent { id: self.sends, source, tag };
        self.sends += 1;
        self.groups[source].queue().send(&vec![sent.id; self.len].into(), 0, tag).unwrap();
        self.arrive(sent);
    }

    fn arrive(&mut self, sent: Sent) {
        match self.posted.iter().position(|receive| receive.filter.fits(&sent)) {
            Some(oldest) => assert_eq!(self.posted.remove(oldest).wait(), sent),
            None => self.waiting.insert(self.waiting.partition_point(|it| it.id < sent.id), sent),
        }
    }

    fn has_message_for(&self, filter: Filter) -> bool {
        self.waiting.iter().any(|sent| filter.fits(sent))
    }

    /// A call may choose among the senders, but must then find that one's oldest message that fits.
    fn index_of(&self, filter: Filter, source: usize) -> usize {
        let index = self.waiting.iter().position(|it| it.source == source && filter.fits(it));
        index.unwrap_or_else(|| panic!("{filter:?} has matched a message from rank {source}"))
    }

    fn take(&mut self, filter: Filter, status: Status) -> Sent {
        let sent = self.waiting.remove(self.index_of(filter, status.source()));
        assert_eq!((status.tag(), status.count::<u64>()), (sent.tag, Some(self.len)));
        sent
    }

    fn post(&mut self, filter: Filter) {
        let receive = Receive::post(&self.groups[0], self.groups[0].stream(), filter, self.len);
        if !self.has_message_for(filter) {
            return self.posted.push(receive);
        }
        let got = receive.wait();
        assert_eq!(got, self.waiting.remove(self.index_of(filter, got.source)));
    }

    /// Makes one of the blocking calls, or if that would wait for ever, of those that don't block.
    fn probe_or_receive(&mut self, filter: Filter, kind: u8) {
        let (group, Filter(from, tag)) = (self.groups[0].clone(), filter);
        if !self.has_message_for(filter) {
            assert!(group.try_probe(from, tag).unwrap().is_none());
            return assert!(group.try_matched_probe(from, tag).unwrap().is_none());
        }
        let mut data = vec![0; self.len];
        match (kind, tag) {
            (0, _) => {
                let status = group.probe(from, tag).unwrap();
                assert_eq!(status.tag(), self.waiting[self.index_of(filter, status.source())].tag);
                let again = group.try_probe(from, tag).unwrap().unwrap();
                assert_eq!((again.source(), again.tag()), (status.source(), status.tag()));
            }
            (1, _) => {
                let message = group.matched_probe(from, tag).unwrap();
                let sent = self.take(filter, message.status());
                self.claimed.push((sent, message));
            }
            (_, Tag::Is(tag)) => {
                let source = group.recv(&mut data, from, tag).unwrap();
                assert_eq!(id_in(&data), self.waiting.remove(self.index_of(filter, source)).id);
            }
            _ => {
                let status = group.recv_any_tag(&mut data, from).unwrap();
                assert_eq!(id_in(&data), self.take(filter, status).id);
            }
        }
    }

    fn settle_claim(&mut self, index: usize, is_received: bool) {
        let (sent, message) = self.claimed.remove(index);
        if is_received {
            return assert_eq!(id_in(&message.recv_vec(usize::MAX).unwrap()), sent.id);
        }
        drop(message);
        self.arrive(sent);
    }

    fn finish(mut self) {
        while !self.claimed.is_empty() {
            self.settle_claim(0, false);
        }
        while let Some(Filter(source, tag)) = self.posted.first().map(|receive| receive.filter) {
            let source = if let Source::Rank(rank) = source { rank } else { 1 };
            self.send(source, if let Tag::Is(tag) = tag { tag } else { 1 });
        }
        while !self.waiting.is_empty() {
            self.probe_or_receive(Filter(Source::Any, Tag::Any), 2);
        }
        self.probe_or_receive(Filter(Source::Any, Tag::Any), 0);
        self.groups.iter().for_each(|group| group.stream().synchronize().unwrap());
    }
}

#[test]
fn random_programs_match_as_the_model_does() {
    let (rng, groups) = (&mut Rng::with_seed(seed()), world(RANKS));
    for case in 0..60 {
        println!("TEST_SEED={}, case {case}", seed());
        let (waiting, posted, claimed) = Default::default();
        let len = LENGTHS[case % LENGTHS.len()];
        let mut program =
            Program { groups: groups.clone(), len, sends: 0, waiting, posted, claimed };
        // In some cases the messages pile up, and in others the receives.
        let (sends, posts) = (rng.u8(2..12), rng.u8(..6));
        for _ in 0..150 {
            let filter = Filter::random(rng, RANKS);
            match rng.u8(..sends + posts + 5) {
                0 if !program.claimed.is_empty() => {
                    program.settle_claim(rng.usize(..program.claimed.len()), rng.u8(..3) == 0);
                }
                0..5 => program.probe_or_receive(filter, rng.u8(..3)),
                step if step < 5 + sends => program.send(rng.usize(..RANKS), random_tag(rng)),
                _ => program.post(filter),
            }
        }
        program.finish();
    }
}

/// With one sender, the order of the calls decides all, whenever their streams reach them.
#[test]
fn receives_that_streams_hold_match_in_the_order_of_their_calls() {
    let (rng, [sender, receiver]) = (&mut Rng::with_seed(seed()), pair());
    let streams = [(); 4].map(|()| Stream::new().unwrap());
    for case in 0..60 {
        let len = LENGTHS[case % LENGTHS.len()];
        let sent = (0..rng.u64(1..40)).map(|id| Sent { id, source: 0, tag: random_tag(rng) });
        let sent: Vec<_> = sent.collect();
        let mut blockers: Vec<_> = streams[1..].iter().map(hold).collect();
        let (mut left, mut receives) = (sent.clone(), Vec::new());
        while !left.is_empty() {
            let (filter, stream) = (Filter::random(rng, 1), &streams[rng.usize(..streams.len())]);
            if let Some(oldest) = left.iter().position(|sent| filter.fits(sent)) {
                receives.push((Receive::post(&receiver, stream, filter, len), left.remove(oldest)));
            }
        }
        rng.shuffle(&mut blockers);
        for Sent { id, tag, .. } in sent {
            sender.queue().send(&vec![id; len].into(), 1, tag).unwrap();
            // Polling lets the receives that can start do so.
            receives[0].0.work.is_done();
            blockers.truncate(blockers.len().saturating_sub((rng.u8(..8) == 0).into()));
        }
        drop(blockers);
        for (receive, expected) in receives {
            assert_eq!(receive.wait(), expected, "TEST_SEED={}, case {case}", seed());
        }
    }
}
