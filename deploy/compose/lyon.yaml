noise_by: hub

datasets:
  patients:
    s3:
      endpoint: http://lyon-s3:9000
      bucket: research
      prefix: patients
      access_key: {env: MINIO_ROOT_USER}
      secret_key: {env: MINIO_ROOT_PASSWORD}
    patient: id

rules:
  - people: [researcher]
    methods: [count, mean]
    each: 5%
    total: 50%
