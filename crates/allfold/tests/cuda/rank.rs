//! A rank with its device and its stream, and calls whose results are checked.

use std::time::Duration;

use allfold::cuda::Device;
use allfold::{Buffer, Builder, Group, Op, Queue, Result, Split, Stream, Work};

use crate::harness::Me;
use crate::machine::device_of;
use crate::support::{self, read};
use crate::traffic::{assert_from, assert_sum, values};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Turns a hang into a failure, before the harness would kill the rank that can explain it.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

pub fn builder<'a>() -> Builder<'a> {
    Group::builder().timeout(DEFAULT_TIMEOUT).sync_timeout(DEFAULT_TIMEOUT)
}

/// Runs `body` on every rank, each in a thread.
pub fn on_each(groups: &[Group], body: impl Fn(&Rank) + Sync) {
    support::on_each(groups, |group| body(&Rank::new(group.clone())));
}

/// Two ranks on one device, for a test that drives both from one thread.
pub fn pair(device: &Device) -> [Rank; 2] {
    let groups: [Group; 2] = builder().threads(2).unwrap().try_into().unwrap();
    groups.map(|group| Rank::on(*device, group).unwrap())
}

/// The same, with their staging set up. The buffers of that first call are never freed.
pub fn warm_pair(device: &Device) -> [Rank; 2] {
    let ranks = pair(device);
    let sum = |rank: &Rank| {
        let data = std::mem::ManuallyDrop::new(rank.values(0, 1).unwrap());
        rank.queue().all_reduce(&data, &data, Op::Sum).unwrap()
    };
    wait_all(&ranks.each_ref().map(sum));
    ranks
}

pub fn wait_all(works: &[Work]) {
    works.iter().for_each(|work| work.wait().unwrap());
}

pub struct Rank {
    pub group: Group,
    pub device: Device,
    pub stream: Stream,
}

impl Rank {
    pub fn new(group: Group) -> Self {
        Self::on(device_of(group.rank()), group).unwrap()
    }

    pub fn on(device: Device, group: Group) -> Result<Self> {
        Ok(Self { stream: device.stream()?, device, group })
    }

    pub fn join(me: &Me) -> Self {
        // The context comes first, since making it may take a second.
        Self::on(device_of(me.rank), builder().build().unwrap()).unwrap()
    }

    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    pub fn queue(&self) -> Queue<'_> {
        self.group.queue_on(&self.stream)
    }

    /// This rank's [`values`], on its device.
    pub fn values(&self, salt: u32, len: usize) -> Result<Buffer<u32>> {
        self.device.upload(&values(self.rank(), salt, len))
    }

    pub fn all_reduce(&self, salt: u32, len: usize) -> Result<()> {
        let data = self.values(salt, len)?;
        self.queue().all_reduce(&data, &data, Op::Sum)?.wait()?;
        assert_sum(&data.try_borrow()?, self.group.size(), salt);
        Ok(())
    }

    pub fn all_gather(&self, salt: u32, len: usize) -> Result<()> {
        let (own, all) = (self.values(salt, len)?, self.device.alloc(len * self.group.size())?);
        self.queue().all_gather(&own, &all, Split::Even)?.wait()?;
        let all = all.try_borrow()?;
        all.chunks(len).enumerate().for_each(|(from, block)| assert_from(block, from, salt));
        Ok(())
    }

    /// Each rank sends to the next.
    pub fn pass_on(&self, salt: u32, len: usize) -> Result<()> {
        let (rank, size) = (self.rank(), self.group.size());
        let (from, inbox) = ((rank + size - 1) % size, self.device.alloc(len)?);
        let receive = self.queue().recv(&inbox, from, 0)?;
        self.queue().send(&self.values(salt, len)?, (rank + 1) % size, 0)?.wait()?;
        receive.wait()?;
        assert_from(&inbox.try_borrow()?, from, salt);
        Ok(())
    }
}

#[track_caller]
pub fn assert_filled(buffer: &Buffer<u8>, value: u8) {
    let bytes = read(buffer);
    if let Some(at) = bytes.iter().position(|&byte| byte != value) {
        panic!("byte {at} of {} is {}, not {value}", bytes.len(), bytes[at]);
    }
}
