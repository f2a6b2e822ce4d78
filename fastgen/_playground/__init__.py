"""A Streamlit page, and the processes that hold its engines: one for each way of offloading."""
