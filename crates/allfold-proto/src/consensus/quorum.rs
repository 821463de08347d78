//! The quorum rule: which members may go on without the others.

/// More than half of all members; or half, with rank 0; or all that are not `dead`.
///
/// A majority of the living would not do. A member may have helped the other side to a majority
/// before it died.
pub(super) fn is_quorum(present: &[bool], dead: &[bool]) -> bool {
    let weight = 2 * present.iter().filter(|&&is_present| is_present).count();
    weight + usize::from(present[0]) > present.len()
        || present.iter().zip(dead).all(|(&is_present, &is_dead)| is_present || is_dead)
}
