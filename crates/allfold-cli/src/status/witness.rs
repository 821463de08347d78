//! The reports, sorted by group.

use std::collections::{BTreeMap, HashMap};

use allfold::observe::{Group, Record, Report, Scene};

/// One rank of one group, which has answered.
#[derive(Clone, Copy)]
pub struct Witness<'a> {
    pub record: &'a Record,
    pub group: &'a Group,
    pub scene: &'a Scene,
}

/// Those of one group, by rank. There is at least one.
pub type Witnesses<'a> = BTreeMap<usize, Witness<'a>>;

/// The groups come in the order in which the reports name them.
pub fn by_group(reports: &[Report]) -> Vec<Witnesses<'_>> {
    let (mut groups, mut places) = (Vec::new(), HashMap::new());
    for Report { record, scenes } in reports {
        for group in &record.groups {
            let Some(scene) = scenes.iter().find(|scene| scene.group_id == group.id) else {
                continue;
            };
            let place = *places.entry(&group.id).or_insert(groups.len());
            groups.resize_with(places.len(), Witnesses::new);
            groups[place].insert(group.rank, Witness { record, group, scene });
        }
    }
    groups
}
