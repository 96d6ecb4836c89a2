//! What `paceline.Grouping` is made of.

use pyo3::prelude::*;

use crate::errors::raise;

#[pyclass(frozen, module = "paceline._native")]
pub struct Grouping(pub paceline::Grouping);

#[pymethods]
impl Grouping {
    #[new]
    fn new(replicas: u32, stride: u32, size: Option<u32>) -> PyResult<Self> {
        paceline::Grouping::new(replicas, stride, size).map(Self).map_err(raise)
    }

    /// Replicas, stride and size.
    fn numbers(&self) -> (u32, u32, u32) {
        (self.0.replicas(), self.0.stride(), self.0.size())
    }

    fn groups(&self) -> Vec<Vec<u32>> {
        self.0.groups().map(|group| group.ranks().map(|rank| rank.0).collect()).collect()
    }

    fn transpose(&self, within: Option<&Self>) -> PyResult<Self> {
        self.0.transpose(within.map(|within| within.0)).map(Self).map_err(raise)
    }
}
