//! Programs for buffers that the host cannot address.
//!
//! The parts of the input and the output that a slice uses are its *pages*. Each gets a place in
//! the slice's scratch. The input's are loaded before the first round, and the output's are stored
//! after the last. So the bits are the host's, and no buffer is ever on the host as a whole.

use super::program::{Area, Compute, Page, Place, Program, Step, Way};

impl Program {
    /// Rewrites a finished program so that it uses nothing but its scratch.
    pub fn page(&mut self) {
        let mut used = Vec::new();
        self.for_each_place(|place| used.push(*place));
        used.retain(|place| place.area != Area::Scratch && place.len > 0);
        used.sort_unstable_by_key(|place| (place.area, place.at));
        used.dedup_by(|next, merged| {
            let touches = next.area == merged.area && next.at <= merged.at + merged.len;
            if touches {
                merged.len = merged.len.max(next.at + next.len - merged.at);
            }
            touches
        });
        let page = |place: Place| Page { place, scratch_at: self.scratch(place.len).at };
        let pages: Vec<_> = used.into_iter().map(page).collect();

        self.for_each_place(|place| match place.area {
            Area::Scratch => {}
            _ if place.len == 0 => *place = Place::new(Area::Scratch, 0..0),
            area => {
                let after =
                    pages.partition_point(|it| (it.place.area, it.place.at) <= (area, place.at));
                let Page { place: whole, scratch_at } = pages[after - 1];
                (place.area, place.at) = (Area::Scratch, scratch_at + place.at - whole.at);
            }
        });
        self.steps.insert(0, Step::Page(Way::In));
        self.steps.push(Step::Page(Way::Out));
        self.pages = pages;
    }

    /// Those that come in from the input, or those that go out to the output.
    pub fn pages(&self, way: Way) -> &[Page] {
        let inputs = self.pages.partition_point(|page| page.place.area == Area::Input);
        match way {
            Way::In => &self.pages[..inputs],
            Way::Out => &self.pages[inputs..],
        }
    }

    fn for_each_place(&mut self, mut visit: impl FnMut(&mut Place)) {
        self.sources.iter_mut().for_each(&mut visit);
        for step in &mut self.steps {
            match step {
                Step::Send(message) | Step::Recv(message) => visit(&mut message.place),
                Step::Compute(Compute::Copy { from, to }) => {
                    [from, to].into_iter().for_each(&mut visit)
                }
                Step::Compute(
                    Compute::Fill(place, _)
                    | Compute::Verify(place)
                    | Compute::Fold { to: place, .. },
                ) => visit(place),
                Step::Await | Step::Page(_) => {}
            }
        }
    }
}
