# One search on Kubernetes, with KubeRay 1.6 or later. Change each value in capitals, then:
#   kubectl create configmap selfreg-spec --from-file=spec.yaml
#   kubectl create secret generic selfreg-storage --from-env-file=KEYS.env
#   kubectl create secret docker-registry selfreg-registry --docker-server=REGISTRY \
#     --docker-username=USER --docker-password=PASSWORD
#   kubectl apply -f rayjob.yaml
# The GPU nodes need NVIDIA's driver 580 or later.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: selfreg
spec:
  # Resumes the run if it exists, so that a retry after a lost head goes on where it was.
  entrypoint: >-
    bash -c "if selfreg status s3://BUCKET/runs/NAME > /dev/null 2>&1;
    then selfreg resume s3://BUCKET/runs/NAME --address auto;
    else selfreg search /spec/spec.yaml --storage s3://BUCKET/runs --name NAME --address auto; fi"
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      imagePullSecrets: [{name: selfreg-registry}]
      containers: [{name: submitter, image: REGISTRY/selfreg:1}]
  rayClusterSpec:
    rayVersion: 2.61.0
    # KubeRay makes a random token, and gives it to every Ray container.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          imagePullSecrets: [{name: selfreg-registry}]
          containers:
            - name: ray-head
              image: REGISTRY/selfreg:1
              envFrom: [{secretRef: {name: selfreg-storage}}]
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: [{name: spec, mountPath: /spec}]
          volumes: [{name: spec, configMap: {name: selfreg-spec}}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            imagePullSecrets: [{name: selfreg-registry}]
            # Spot nodes on GKE. On EKS, write eks.amazonaws.com/capacityType: SPOT.
            nodeSelector: {cloud.google.com/gke-spot: "true"}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: REGISTRY/selfreg:1
                envFrom: [{secretRef: {name: selfreg-storage}}]
                resources:
                  requests: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
