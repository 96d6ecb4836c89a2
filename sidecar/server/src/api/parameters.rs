//! The arguments in a call's query.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use axum::{extract::Query, http::Uri};
use paceline_core::{Rank, list};
use paceline_protocol::{Fault, rank_argument};

pub struct Parameters(BTreeMap<String, String>);

impl Parameters {
    /// Refuses any name that is not among `known`, or that comes twice.
    pub fn parse(uri: &Uri, call: &str, known: &[&str]) -> Result<Self, Fault> {
        let Query(pairs) = Query::<Vec<(String, String)>>::try_from_uri(uri)
            .map_err(|error| Fault::usage(error.body_text()))?;
        let mut values = BTreeMap::new();
        for (name, value) in pairs {
            let name = name.to_ascii_lowercase();
            if !known.contains(&name.as_str()) {
                let choices = if known.is_empty() { "none".into() } else { list(known) };
                return Err(Fault::usage(format!(
                    "unknown parameter {name:?}; {call} takes {choices}"
                )));
            }
            if values.insert(name.clone(), value).is_some() {
                return Err(Fault::usage(format!("the parameter {name} is given twice")));
            }
        }
        Ok(Self(values))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// A value whose own error names the choices.
    pub fn choice<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Fault> {
        self.text(name)
            .map(|text| text.parse().map_err(|error: T::Err| Fault::usage(error.to_string())))
            .transpose()
    }

    /// `none` and `null` stand for an absent number, as `None` does in Python.
    pub fn number<T: FromStr>(&self, name: &str, what: &str) -> Result<Option<T>, Fault> {
        let is_none =
            |text: &str| ["none", "null"].iter().any(|none| text.eq_ignore_ascii_case(none));
        let parse = |text: &str| {
            text.parse().map_err(|_| Fault::usage(format!("{name} must be {what}, not {text:?}")))
        };
        self.text(name).map(str::trim).filter(|text| !is_none(text)).map(parse).transpose()
    }

    pub fn integer(&self, name: &str) -> Result<Option<i64>, Fault> {
        self.number(name, "a 64-bit integer")
    }

    pub fn rank(&self, name: &str, size: u32) -> Result<Option<Rank>, Fault> {
        let value: Option<i64> = self.number(name, &format!("a rank from 0 to {}", size - 1))?;
        value.map(|value| rank_argument(name, value, size)).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<bool, Fault> {
        match self.text(name).map(|text| text.trim().to_ascii_lowercase()).as_deref() {
            None | Some("false" | "0") => Ok(false),
            Some("true" | "1" | "") => Ok(true),
            Some(other) => {
                Err(Fault::usage(format!("{name} must be true or false, not {other:?}")))
            }
        }
    }

    pub fn lengths<T: FromStr>(&self, name: &str) -> Result<Option<Vec<T>>, Fault> {
        let parse = |text: &str| {
            let lengths: Result<_, _> =
                text.split_terminator(',').map(|len| len.trim().parse()).collect();
            lengths.map_err(|_| {
                Fault::usage(format!(
                    "{name} must be lengths separated by commas, such as 3,4, not {text:?}"
                ))
            })
        };
        self.text(name).map(parse).transpose()
    }
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T, Fault> {
    value.ok_or_else(|| Fault::usage(format!("this call needs the parameter {name}")))
}
