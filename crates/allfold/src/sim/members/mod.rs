//! Every rank's `Gossip`, under kills, leaves, freezes and cuts.
//!
//! [`network`] carries messages of any type, and [`member`] does with them what the engine's watch
//! thread does. Another protocol needs a variant of `Message`, and its state in `Member`.

mod member;
mod network;
mod tests;
mod world;
