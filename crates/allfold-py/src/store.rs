//! Adapts a `torch.distributed` store, so that ranks can use it for the rendezvous.

use allfold::StoreError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::waiting::raise_instead;

pub struct TorchStore(pub Py<PyAny>);

impl TorchStore {
    /// The store's own exception reaches the program as it is.
    fn ask<T>(&self, ask: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T, StoreError> {
        Python::attach(|py| ask(self.0.bind(py))).map_err(|exception| {
            raise_instead(exception);
            "it raised an exception".into()
        })
    }
}

impl allfold::Store for TorchStore {
    fn append(&self, key: &str, bytes: &[u8]) -> Result<(), StoreError> {
        self.ask(|store| {
            store.call_method1("append", (key, PyBytes::new(store.py(), bytes))).map(drop)
        })
    }

    fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        self.ask(|store| store.call_method1("get", (key,))?.extract())
    }

    fn add(&self, key: &str, amount: u64) -> Result<u64, StoreError> {
        self.ask(|store| store.call_method1("add", (key, amount))?.extract())
    }

    /// The host of the `TCPStore` under any number of `PrefixStore`s.
    fn host(&self) -> Option<String> {
        Python::attach(|py| {
            let under = |store: &Bound<'_, PyAny>| {
                store.getattr("underlying_store").ok().map(Bound::unbind)
            };
            let stores =
                std::iter::successors(Some(self.0.clone_ref(py)), |store| under(store.bind(py)));
            // A mock has every attribute, without end.
            stores.take(64).find_map(|store| store.bind(py).getattr("host").ok()?.extract().ok())
        })
    }
}
