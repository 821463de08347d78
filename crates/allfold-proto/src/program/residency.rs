//! Tracks which bytes of a slice are on the device, while its program is being rewritten.

use std::ops::Range;

use super::instructions::{Area, Extent};

/// An `extent` of the original program whose bytes are on the device, `at` another extent.
#[derive(Clone, Copy)]
pub(super) struct Resident {
    pub extent: Extent,
    pub at: Extent,
    /// Whether their mirror has them too.
    pub is_mirrored: bool,
}

/// The extents that are on the device: in order, and disjoint.
#[derive(Default)]
pub(super) struct Residents(Vec<Resident>);

impl Residents {
    /// Those inside `extent`.
    pub fn within(&mut self, extent: Extent) -> &mut [Resident] {
        let range = self.isolate(extent);
        &mut self.0[range]
    }

    pub fn of(&self, area: Area) -> impl Iterator<Item = Resident> {
        self.0.iter().copied().filter(move |resident| resident.extent.area == area)
    }

    /// Cuts `extent` into parts, each with where the device has it, if it does.
    pub fn parts(&mut self, extent: Extent) -> Vec<(Extent, Option<Extent>)> {
        let (mut parts, mut next) = (Vec::new(), extent.at);
        for resident in self.within(extent) {
            parts.push((Extent::new(extent.area, next..resident.extent.at), None));
            parts.push((resident.extent, Some(resident.at)));
            next = resident.extent.at + resident.extent.len;
        }
        parts.push((Extent::new(extent.area, next..extent.at + extent.len), None));
        parts.retain(|part| part.0.len > 0);
        parts
    }

    pub fn insert(&mut self, resident: Resident) {
        let range = self.isolate(resident.extent);
        self.0.splice(range, [resident]);
    }

    pub fn remove(&mut self, extent: Extent) {
        let range = self.isolate(extent);
        self.0.drain(range);
    }

    /// Splits those that reach over an end of `extent`, and returns the ones inside.
    fn isolate(&mut self, extent: Extent) -> Range<usize> {
        self.split_at(extent.start())..self.split_at(extent.end())
    }

    /// Returns how many lie before the point.
    fn split_at(&mut self, point: (Area, usize)) -> usize {
        let index = self.0.partition_point(|resident| resident.extent.end() <= point);
        let Some(&whole) = self.0.get(index).filter(|it| it.extent.start() < point) else {
            return index;
        };
        let cut = point.1 - whole.extent.at;
        let halves = [0..cut, cut..whole.extent.len].map(|half| Resident {
            extent: whole.extent.part(half.clone()),
            at: whole.at.part(half),
            ..whole
        });
        self.0.splice(index..=index, halves);
        index + 1
    }
}
