//! Lays out the pinned host memory of a slice whose buffers are on a device.
//!
//! The CPU sends, receives or folds some parts of the slice's input, output and scratch. Each such
//! part gets a *mirror* in the pinned scratch, in which adjacent bytes stay adjacent.

use super::instructions::{Area, Extent, Program};

/// Each mirrored extent, in order, with its offset in the pinned scratch.
pub(super) struct Mirrors(Vec<(Extent, usize)>);

impl Mirrors {
    /// Makes room in `program` for the `used` extents, which may overlap.
    pub fn new(mut used: Vec<Extent>, program: &mut Program) -> Self {
        used.retain(|extent| extent.len > 0);
        used.sort_unstable_by_key(Extent::start);
        used.dedup_by(|next, merged| {
            let touches = next.start() <= merged.end();
            if touches {
                merged.len = merged.len.max(next.at + next.len - merged.at);
            }
            touches
        });
        let mirror = |extent: Extent| {
            // Whatever was aligned stays so.
            let skew = extent.at % 64;
            (extent, program.scratch(skew + extent.len).at + skew)
        };
        Self(used.into_iter().map(mirror).collect())
    }

    /// Where the mirror of this extent is in the pinned scratch.
    pub fn pinned(&self, extent: Extent) -> Extent {
        if extent.len == 0 {
            return Extent::new(Area::Scratch, 0..0);
        }
        let (mirror, at) = self.0[self.0.partition_point(|it| it.0.start() <= extent.start()) - 1];
        debug_assert!(extent.end() <= mirror.end(), "{extent:?} has no mirror");
        Extent { area: Area::Scratch, at: at + extent.at - mirror.at, len: extent.len }
    }

    pub fn of(&self, area: Area) -> Vec<Extent> {
        self.0.iter().map(|mirror| mirror.0).filter(|mirror| mirror.area == area).collect()
    }
}
