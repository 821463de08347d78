//! The pinned slots through which a collective across hosts reaches CUDA memory.

use super::crane::DeviceOperands;
use crate::buffer::{Berth, Span};
use crate::device::{Device, Event};
use crate::error::Result;
use crate::plan::hosts::{Page, Way};

pub(super) struct Pager {
    /// Each slot's scratch, and the way in which its pages have begun to move.
    slots: Vec<(Berth, Option<Way>)>,
}

impl Pager {
    pub fn new(device: Device, depth: usize) -> Self {
        Self { slots: (0..depth).map(|_| (Berth::new(device), None)).collect() }
    }

    /// Gives the slot to a new slice.
    pub fn open(&mut self, slot: usize, scratch_bytes: usize) -> Result<()> {
        let (berth, moving) = &mut self.slots[slot];
        *moving = None;
        berth.make_room(scratch_bytes)
    }

    pub fn scratch(&self, slot: usize) -> Span<'_> {
        self.slots[slot].0.span()
    }

    /// Returns whether the pages have moved. If not, it is called again.
    pub fn page(
        &mut self,
        slot: usize,
        way: Way,
        pages: &[Page],
        operands: DeviceOperands<'_>,
    ) -> Result<bool> {
        let (berth, moving) = &mut self.slots[slot];
        if moving.replace(way) != Some(way) {
            let whole = if way == Way::In { operands.input } else { operands.output };
            let part =
                |page: &Page| Ok((whole.part(page.place.at, page.place.len)?, page.scratch_at));
            match way {
                Way::In => berth.load(pages.iter().map(part))?,
                Way::Out if whole.is_writable() => berth.store(pages.iter().map(part))?,
                // A root in place, which has its data already.
                Way::Out => {}
            }
        }
        berth.is_idle()
    }

    /// As of the last look.
    pub fn is_busy(&self) -> bool {
        self.slots.iter().any(|(berth, _)| berth.is_busy())
    }

    pub fn unfinished(&self) -> Vec<Event> {
        self.slots.iter().filter_map(|(berth, _)| berth.unfinished()).collect()
    }
}
