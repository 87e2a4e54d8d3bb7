"""A Streamlit app. Its upload is a request of its own, which must meet the page's WebSocket."""

import hashlib

import streamlit as st

st.session_state.setdefault("clicks", 0)
if st.button("Count"):
    st.session_state.clicks += 1
st.text(f"port {st.get_option('server.port')}, clicks {st.session_state.clicks}")

if file := st.file_uploader("A file"):
    st.text(f"sha256 {hashlib.sha256(file.getvalue()).hexdigest()}")
