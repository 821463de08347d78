//! Loom models of streams. Loom runs each interleaving on the shipped code, and reports a lost
//! wake-up as a deadlock.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use loom::sync::mpsc::{Sender, channel};
use loom::thread;

use super::{Kind, Label, Node, Order, Stream, Work};
use crate::error::{Error, ErrorKind};
use crate::sync::Mutex;

fn explore(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(model);
}

fn stream() -> Stream {
    Stream::with_sync_timeout(Duration::MAX)
}

/// An item that the model itself finishes, as the runtime would.
fn queue(stream: &Stream) -> (Arc<Node>, Work) {
    let mut tail = stream.tail().unwrap();
    let node = tail.node(Label::plain("a call"), Kind::Closure);
    tail.append(&node, Order::Collective);
    node.launch(None);
    (Arc::clone(&node), Work::new(node, Duration::MAX))
}

fn fail_on_another_thread(node: Arc<Node>) {
    thread::spawn(move || node.finish(Err(Error::invalid("no"))));
}

#[test]
fn every_waiter_gets_the_outcome() {
    explore(|| {
        let (node, work) = queue(&stream());
        let clone = work.clone();
        let other = thread::spawn(move || clone.wait());
        fail_on_another_thread(node);
        assert_eq!(work.wait().unwrap_err().kind(), ErrorKind::Invalid);
        assert_eq!(other.join().unwrap().unwrap_err().kind(), ErrorKind::Invalid);
    });
}

#[test]
fn callbacks_run_in_order_whenever_they_are_added() {
    explore(|| {
        let (node, work) = queue(&stream());
        let (sender, receiver) = channel();
        fail_on_another_thread(node);
        for index in 0..2 {
            let sender = sender.clone();
            work.on_done(move |outcome| sender.send((index, outcome.is_err())).unwrap());
        }
        assert_eq!([receiver.recv().unwrap(), receiver.recv().unwrap()], [(0, true), (1, true)]);
    });
}

#[test]
fn a_pending_future_is_woken() {
    struct Notify(Mutex<Sender<()>>);
    impl Wake for Notify {
        fn wake(self: Arc<Self>) {
            self.0.lock().send(()).unwrap();
        }
    }
    explore(|| {
        let (node, mut work) = queue(&stream());
        let (sender, receiver) = channel();
        let waker = Waker::from(Arc::new(Notify(Mutex::new(sender))));
        thread::spawn(move || node.finish(Ok(())));
        let mut poll = || Pin::new(&mut work).poll(&mut Context::from_waker(&waker));
        if poll().is_pending() {
            receiver.recv().unwrap();
        }
        assert_eq!(poll(), Poll::Ready(Ok(())));
    });
}

#[test]
fn an_item_queued_while_the_last_one_fails_inherits_the_failure() {
    explore(|| {
        let stream = stream();
        fail_on_another_thread(queue(&stream).0);
        let (next, work) = queue(&stream);
        next.finish(Ok(()));
        assert_eq!(work.wait().unwrap_err().kind(), ErrorKind::Invalid);
    });
}

#[test]
fn an_item_queued_after_a_reported_failure_does_not_inherit_it() {
    explore(|| {
        let stream = stream();
        let ((first, work), (skipped, _)) = (queue(&stream), queue(&stream));
        skipped.finish(Ok(()));
        fail_on_another_thread(first);
        work.wait().unwrap_err();
        let (next, work) = queue(&stream);
        next.finish(Ok(()));
        work.wait().unwrap();
    });
}

#[test]
fn an_event_is_reached_only_after_the_work_before_it() {
    explore(|| {
        let (producer, consumer) = (stream(), stream());
        let (node, work) = queue(&producer);
        thread::spawn(move || node.finish(Ok(())));
        consumer.wait_event(&producer.record().unwrap()).unwrap();
        consumer.synchronize().unwrap();
        assert!(work.is_done());
    });
}
