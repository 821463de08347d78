//! Which bytes of a slice are on the device, at one point of its program.

use std::ops::Range;

use super::program::{Area, Place};

/// Bytes of the program's `place` that the device has `at` another.
#[derive(Clone, Copy)]
pub(super) struct Resident {
    pub place: Place,
    pub at: Place,
    /// Whether their page has them too.
    pub is_paged: bool,
}

/// In order, and disjoint.
#[derive(Default)]
pub(super) struct Residents(Vec<Resident>);

impl Residents {
    /// Those inside `place`.
    pub fn within(&mut self, place: Place) -> &mut [Resident] {
        let range = self.isolate(place);
        &mut self.0[range]
    }

    pub fn of(&self, area: Area) -> impl Iterator<Item = Resident> {
        self.0.iter().copied().filter(move |resident| resident.place.area == area)
    }

    /// Cuts `place` into parts, each with where the device has it, if it does.
    pub fn parts(&mut self, place: Place) -> Vec<(Place, Option<Place>)> {
        let (mut parts, mut next) = (Vec::new(), place.at);
        for resident in self.within(place) {
            parts.push((Place::new(place.area, next..resident.place.at), None));
            parts.push((resident.place, Some(resident.at)));
            next = resident.place.at + resident.place.len;
        }
        parts.push((Place::new(place.area, next..place.at + place.len), None));
        parts.retain(|part| part.0.len > 0);
        parts
    }

    pub fn insert(&mut self, resident: Resident) {
        let range = self.isolate(resident.place);
        self.0.splice(range, [resident]);
    }

    pub fn remove(&mut self, place: Place) {
        let range = self.isolate(place);
        self.0.drain(range);
    }

    /// Splits those that reach over an end of `place`, and returns the ones inside.
    fn isolate(&mut self, place: Place) -> Range<usize> {
        self.split_at(place.start())..self.split_at(place.end())
    }

    /// Returns how many lie before the point.
    fn split_at(&mut self, point: (Area, usize)) -> usize {
        let index = self.0.partition_point(|resident| resident.place.end() <= point);
        let Some(&whole) = self.0.get(index).filter(|it| it.place.start() < point) else {
            return index;
        };
        let cut = point.1 - whole.place.at;
        let halves = [0..cut, cut..whole.place.len].map(|half| Resident {
            place: whole.place.part(half.clone()),
            at: whole.at.part(half),
            ..whole
        });
        self.0.splice(index..=index, halves);
        index + 1
    }
}
