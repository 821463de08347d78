//! Lets ranks meet through one of torch's stores.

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
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.ask(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.ask(|store| match store.call_method1("check", ([key],))?.is_truthy()? {
            true => store.call_method1("get", (key,))?.extract().map(Some),
            false => Ok(None),
        })
    }

    fn increment(&self, key: &str) -> Result<u64, StoreError> {
        self.ask(|store| store.call_method1("add", (key, 1))?.extract())
    }
}
