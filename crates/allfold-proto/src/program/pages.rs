//! The pinned memory of a slice whose buffers are on a device.
//!
//! The parts of its input, output and scratch that the host itself works on are its *pages*. Each
//! gets a place in the pinned scratch, so that bytes which were adjacent still are.

use super::program::{Area, Place, Program};

/// Each page, in order, with its offset in the pinned scratch.
pub(super) struct Pages(Vec<(Place, usize)>);

impl Pages {
    /// Makes room in `program` for the `used` places, which may overlap.
    pub fn new(mut used: Vec<Place>, program: &mut Program) -> Self {
        used.retain(|place| place.len > 0);
        used.sort_unstable_by_key(Place::start);
        used.dedup_by(|next, merged| {
            let touches = next.start() <= merged.end();
            if touches {
                merged.len = merged.len.max(next.at + next.len - merged.at);
            }
            touches
        });
        let page = |place: Place| {
            // Whatever was aligned stays so.
            let skew = place.at % 64;
            (place, program.scratch(skew + place.len).at + skew)
        };
        Self(used.into_iter().map(page).collect())
    }

    /// Where the host finds a part of a page.
    pub fn pinned(&self, place: Place) -> Place {
        if place.len == 0 {
            return Place::new(Area::Scratch, 0..0);
        }
        let (page, at) = self.0[self.0.partition_point(|it| it.0.start() <= place.start()) - 1];
        debug_assert!(place.end() <= page.end(), "{place:?} is in no page");
        Place { area: Area::Scratch, at: at + place.at - page.at, len: place.len }
    }

    pub fn of(&self, area: Area) -> Vec<Place> {
        self.0.iter().map(|page| page.0).filter(|page| page.area == area).collect()
    }
}
