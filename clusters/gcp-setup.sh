#!/bin/bash
# What gcp.yaml needs in an empty project: a bucket, a registry, and an account for each kind of node.
#   bash clusters/gcp-setup.sh PROJECT BUCKET
set -euo pipefail
export CLOUDSDK_CORE_PROJECT=$1
bucket=gs://$2 region=us-central1 accounts=$1.iam.gserviceaccount.com

gcloud services enable {compute,iam,cloudresourcemanager,artifactregistry,storage}.googleapis.com
gcloud storage buckets create "$bucket" --location "$region" --uniform-bucket-level-access
gcloud artifacts repositories create selfreg --repository-format docker --location "$region"

# Ray's launcher gives the head the first of these accounts, and adds the roles that start workers.
for name in ray-autoscaler-sa-v1 selfreg-worker; do
  gcloud iam service-accounts create "$name"
done
sleep 60 # A new account can take a minute before a policy may name it.
for name in ray-autoscaler-sa-v1 selfreg-worker; do
  member=serviceAccount:$name@$accounts
  gcloud artifacts repositories add-iam-policy-binding selfreg --location "$region" \
    --member "$member" --role roles/artifactregistry.reader
  for role in objectAdmin bucketViewer; do
    gcloud storage buckets add-iam-policy-binding "$bucket" \
      --member "$member" --role "roles/storage.$role"
  done
done

echo "REGISTRY is:"
gcloud artifacts repositories describe selfreg --location "$region" --format 'value(registryUri)'
