//! Meeting through a key-value store that the launcher provides.

use std::time::Duration;

use super::Vigil;
use crate::error::{Error, ErrorKind, Result};
use crate::member::Card;

/// Any error of a [`Store`].
pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// A key-value store that all ranks of one group share, such as a launcher's.
///
/// It is used only while the group forms, on the thread that forms it. All keys start with
/// `allfold/`. The same ranks may form a group through one store again and again.
pub trait Store {
    /// Stores a value.
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError>;
    /// Returns a value, or `None` if nobody has set it. It must not wait for the key.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError>;
    /// Adds one to a counter that starts at zero, and returns the sum.
    fn increment(&self, key: &str) -> Result<u64, StoreError>;
}

/// Returns every rank's card.
pub(crate) fn exchange(
    store: &dyn Store,
    card: &Card,
    rank: usize,
    size: usize,
    vigil: &mut Vigil<'_>,
) -> Result<Vec<Card>> {
    let failed = |cause| Error::new(ErrorKind::System, format!("the store failed: {cause}"));
    // A fresh set of keys for each forming, since the old ones are never deleted.
    let round = store.increment(&format!("allfold/joins/{rank}")).map_err(failed)?;
    let key = |rank| format!("allfold/{round}/{rank}");
    store.set(&key(rank), &super::write_entry(card, rank, size)).map_err(failed)?;

    let mut cards = vec![None; size];
    let mut pause = Duration::from_micros(200);
    loop {
        for (other, card) in cards.iter_mut().enumerate().filter(|(_, card)| card.is_none()) {
            if let Some(entry) = store.get(&key(other)).map_err(failed)? {
                *card = Some(super::read_entry(&entry, rank, size)?.1);
            }
        }
        let missing: Vec<_> = (0..size).filter(|&rank| cards[rank].is_none()).collect();
        if missing.is_empty() {
            return Ok(cards.into_iter().flatten().collect());
        }
        pause = vigil.nap(&missing)?.min(pause * 2);
        std::thread::sleep(pause);
    }
}
