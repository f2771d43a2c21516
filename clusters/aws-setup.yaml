# What aws.yaml needs in an empty account: a bucket, a registry, and a role for each kind of node.
#   aws cloudformation deploy --template-file clusters/aws-setup.yaml --stack-name selfreg \
#     --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=BUCKET
AWSTemplateFormatVersion: "2010-09-09"
Parameters:
  Bucket: {Type: String, Description: A new bucket for the data and the runs}

Resources:
  Storage:
    Type: AWS::S3::Bucket
    # Deleting the stack leaves your runs.
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties: {BucketName: {Ref: Bucket}}
  Registry:
    Type: AWS::ECR::Repository
    Properties: {RepositoryName: selfreg, EmptyOnDelete: true}

  NodePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {Fn::GetAtt: [Storage, Arn]}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "${Storage.Arn}/*"}
          - Effect: Allow
            Action: [ecr:GetAuthorizationToken]
            Resource: "*"
          - Effect: Allow
            Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
            Resource: {Fn::GetAtt: [Registry, Arn]}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [{Ref: NodePolicy}]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: selfreg-worker, Roles: [{Ref: WorkerRole}]}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [{Ref: NodePolicy}]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances, ec2:CreateTags]
                Resource: "*"
              - Effect: Allow
                Action: [ec2:StartInstances, ec2:StopInstances, ec2:TerminateInstances]
                Resource: "*"
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: selfreg}}
              # Without this, the head cannot start a worker that has a profile.
              - Effect: Allow
                Action: [iam:PassRole]
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
              # An account's first spot request creates this role.
              - Effect: Allow
                Action: [iam:CreateServiceLinkedRole]
                Resource: "*"
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: selfreg-head, Roles: [{Ref: HeadRole}]}

Outputs:
  Image:
    Description: What to write for REGISTRY/selfreg
    Value: {Fn::GetAtt: [Registry, RepositoryUri]}
