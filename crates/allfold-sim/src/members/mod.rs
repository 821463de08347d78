//! Runs every rank's `Gossip` while ranks die, leave, freeze and are cut off.
//!
//! [`network`] carries messages of any type, and [`member`] handles them as the real watch thread
//! does. To simulate another protocol, add a variant to `GossipMessage`, and its state to `Member`.

mod member;
mod network;
mod tests;
mod world;
