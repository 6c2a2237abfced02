# The template of E2B's code interpreter: Jupyter kernels behind the API that `runCode` calls.
ARG IMAGE=base
FROM $IMAGE

ARG PIP_INDEX_URL PIP_TRUSTED_HOST PIP_NO_COMPILE
COPY requirements.txt /opt/code-interpreter/
RUN pip install --no-cache-dir -r /opt/code-interpreter/requirements.txt
COPY *.py /opt/code-interpreter/

USER user
WORKDIR /home/user
CMD ["python", "/opt/code-interpreter/server.py"]
