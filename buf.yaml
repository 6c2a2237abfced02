version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  # E2B's SDKs and etcd fix every name in these.
  ignore:
    - proto/e2b
    - proto/etcd
  # The contracts fix these names: many calls return Operation, and the services have no suffix.
  except:
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    - SERVICE_SUFFIX
